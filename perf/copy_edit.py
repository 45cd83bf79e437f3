"""Time n-gram drafts on a real model that copies a text with a small edit, and on one that writes freely.

The settings take turns, since a shared machine's speed drifts. Each figure is the median of the rounds.
"""

import argparse
import json
import statistics

import strata_triton as st

CODE = """\
def read_orders(path):
    orders = []
    with open(path, newline="") as handle:
        for row in csv.DictReader(handle):
            if not row["customer"]:
                raise ValueError(f"order {row['id']} has no customer")
            orders.append(Order(row["id"], row["customer"], float(row["amount"])))
    return orders


def total_by_customer(orders):
    totals = {}
    for order in orders:
        totals[order.customer] = totals.get(order.customer, 0) + order.amount
    return dict(sorted(totals.items(), key=lambda pair: pair[1], reverse=True))
"""
PROMPTS = {
    "copy and edit": f"Rename the variable `totals` to `sums`, and print all the code again.\n\n```python\n{CODE}```",
    "free text": "Why is the sky blue?",
}
DRAFTS = (None, "ngram", "auto")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    models = {draft: st.load(args.model, device=args.device, context=1024, draft=draft) for draft in DRAFTS}
    for name, prompt in PROMPTS.items():
        chat = [{"role": "user", "content": prompt}]
        rounds = [
            {draft: llm.generate(chat, temperature=0, max_tokens=200) for draft, llm in models.items()}
            for _ in range(args.rounds)
        ]
        for draft in DRAFTS:
            stats = rounds[-1][draft].stats
            ratios = [replies[draft].stats.decode_tok_s / replies[None].stats.decode_tok_s for replies in rounds]
            result = {
                "prompt": name,
                "draft": draft,
                "decode_tok_s": round(statistics.median(replies[draft].stats.decode_tok_s for replies in rounds), 1),
                "speedup": round(statistics.median(ratios), 2),
                "tokens": stats.completion_tokens,
                "drafted": stats.drafted,
                "accepted": stats.accepted,
                "same_reply": all(replies[draft].tokens == replies[None].tokens for replies in rounds),
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
