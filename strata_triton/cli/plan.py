"""`strata-triton plan`."""

from __future__ import annotations

import json
from typing import Any

from ..options import LoadOptions
from ..support.sizes import size_text
from .arguments import Json, ModelName, with_loading_flags

_FOR_EXPERTS = "experts", "read_buffers", "pinned_experts"  # rows that a dense model leaves out


@with_loading_flags
def plan(model: ModelName, as_json: Json = False, **loading: Any) -> None:
    """Show where a model would go, without loading it. With --vram, the card need not be here."""
    from ..modelfile import open_model

    options, file = LoadOptions(**loading), open_model(model)
    from ..tools.plan_report import plan_report

    report = plan_report(file, options)
    print(json.dumps(report, indent=2) if as_json else _table(report))


def _table(report: dict[str, Any]) -> str:
    def row(name: str, size: int, note: str = "") -> str:
        label = name.replace("_", " ").replace("kv", "KV").replace("cpu buffers", "CPU buffers")
        return f"{label:22}{size_text(size):>11}  {note}".rstrip()

    def share(count: int) -> str:
        return f"{count:,} of {report['experts']:,} ({count / max(report['experts'], 1):.0%})"

    def section(title: str, parts: dict[str, int], note: str, notes: dict[str, str]) -> list[str]:
        names = [name for name in parts if report["experts"] or name not in _FOR_EXPERTS]
        rows = (row(f"  {name}", parts[name], notes.get(name, "")) for name in names)
        return [row(title, sum(parts.values()), note), *rows]

    notes = {"experts": share(report["expert_slots"]), "pinned_experts": share(report["pinned_experts"])}
    notes["prefix_cache"] = "taken as it is used"
    if report["pageable_experts"]:
        limit = size_text(report["pin_limit"])
        notes["pageable_experts"] = f"{share(report['pageable_experts'])}; this system pins about {limit}"
    if report["borrowed_bytes"]:
        notes["experts"] += f"; a prompt borrows up to {size_text(report['borrowed_bytes'])}"
    lines = [f"{report['device']}, a context of {report['context']:,}, chunks of {report['prefill']:,}"]
    lines += [
        f"up to {report['parallel']} sequences at once, in a KV cache of up to {size_text(report['kv_limit'])}",
        "",
    ]
    budget = f"of {size_text(report['vram_budget'])}, and a reserve of {size_text(report['vram_reserve'])} stays free"
    if report["mapped_bytes"]:
        budget = f"of which {size_text(report['mapped_bytes'])} are used in the mapped file"
    lines += section("Device", report["vram"], budget, notes)
    for card in report["cards"]:
        title, card_notes = f"{card['role'].capitalize()} {card['device']}", {"experts": share(card["experts"])}
        lines += section(title, card["vram"], f"of {size_text(card['vram_budget'])}", card_notes)
    lines += section("Host", report["ram"], f"with a headroom of {size_text(report['ram_headroom'])}", notes)
    if report["experts"]:
        lines.append(row("Only in the file", report["file_bytes"], share(report["file_experts"])))
    return "\n".join(lines)
