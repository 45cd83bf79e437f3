"""What `plan` prints: one model's plan, or a repository's quantizations side by side."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import Any

from ..support.quoting import one_line
from ..support.sizes import size_text
from .tables import aligned

Report = dict[str, Any]

_FOR_EXPERTS = "experts", "read_buffers", "pinned_experts"  # rows that a dense model leaves out
_RATES = {"vram": "VRAM", "bus": "bus", "ram": "RAM", "disk": "disk", "cores": "cores"}


def plan_table(report: Report) -> str:
    """Lay out one model's plan."""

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
        if card["role"] == "peer":
            if card["ram_bytes"]:
                lines.append(row("  experts in its RAM", card["ram_bytes"]))
            lines.append(f"  in {card['takes_part_in']}{_reason(card)}")
    lines += [f"Peer {peer['device']} computes nothing: {peer['why']}" for peer in report["idle_peers"]]
    lines += section("Host", report["ram"], f"with a headroom of {size_text(report['ram_headroom'])}", notes)
    if report["experts"]:
        lines.append(row("Only in the file", report["file_bytes"], share(report["file_experts"])))
    if speed := report["estimated_decode_tok_s"]:
        lines += ["", f"Estimated decode speed: about {_rounded(speed)} tokens/s", *_basis(report)]
    if short := report["missing_disk_bytes"]:
        lines += ["", f"The disk of the Hugging Face cache is {size_text(short)} too small for the download."]
    return "\n".join(lines)


def _reason(peer: Report) -> str:
    """Say why a peer is left out of prompts or of decode, or else what its network has measured."""
    if peer["why"]:
        return f": {peer['why']}"
    if not (network := peer["network"]):
        return ""
    return f"; a round trip takes {1e3 * network['round_trip_s']:.2f} ms, at {8e-9 * network['bytes_per_s']:.2f} Gbit/s"


def quantizations_table(report: Report) -> str:
    """Lay out a repository's models, with the command that starts the recommended one."""
    entries = report["quantizations"]
    rows = [["Quantization", "Size", "Experts in VRAM", "in RAM", "on disk", "Tokens/s, estimated"]]
    rows += map(_cells, entries)
    notes = ["", *(_note(entry, report["recommended"]) for entry in entries)]
    card = f"{size_text(report['free_vram'])} of VRAM on {report['device']}" if report["free_vram"] else "the CPU"
    lines = [f"For {card}, and {size_text(report['free_ram'])} of free RAM:", ""]
    lines += [f"{line}  {note}".rstrip() for line, note in zip(aligned(rows), notes, strict=True)]
    if problems := [f"{_tag(entry)}: {one_line(entry['problem'])}" for entry in entries if entry["problem"]]:
        lines += ["", *problems]
    if report["rates"]:
        lines += ["", *_basis(report)]
    if not report["recommended"]:
        return "\n".join([*lines, "", "None of them can be recommended."])
    command = f"  strata-triton serve {one_line(shlex.quote(report['recommended']))}"
    return "\n".join([*lines, "", "Recommended, as the best balance of precision and speed:", command])


def _tag(entry: Report) -> str:
    return one_line(entry["model"].split(":", 2)[2])


def _cells(entry: Report) -> list[str]:
    size = "-" if entry["bytes"] is None else size_text(entry["bytes"])
    if not (plan := entry["plan"]):
        return [_tag(entry), size, "-", "-", "-", "-"]
    parts, speed = plan["expert_parts"], plan["estimated_decode_tok_s"]
    on_cards = sum(part for tier, part in parts.items() if tier not in ("ram", "file"))
    shares = [f"{part:.0%}" for part in (on_cards, parts["ram"], parts["file"])]
    return [_tag(entry), size, *shares, _rounded(speed) if speed else "-"]


def _note(entry: Report, recommended: str | None) -> str:
    if entry["problem"]:
        return "will not run"
    notes = ["recommended"] if entry["model"] == recommended else []
    if entry["is_variant"]:
        notes.append(f"a variant with {entry['plan']['experts_in_a_layer']} experts")
    if entry["missing_disk_bytes"]:
        notes.append(f"the disk is {size_text(entry['missing_disk_bytes'])} too small")
    return "; ".join(notes)


def _rounded(speed: float) -> str:
    """An estimate has no third digit."""
    return f"{float(f'{speed:.2g}'):g}"


def _basis(report: Report) -> Iterator[str]:
    """Say what an estimate is, and which rates it rests on."""
    yield "The estimate is for one short conversation without drafts, from bytes and these rates (see --rates):"
    for source in ("measured", "stated", "assumed"):
        values = {name: found["value"] for name, found in report["rates"].items() if found["source"] == source}
        texts = [
            f"{values[name]:g} cores" if name == "cores" else f"{label} {float(f'{values[name] / 1e9:.3g}'):g} GB/s"
            for name, label in _RATES.items()
            if name in values
        ]
        if texts:
            yield f"  {source}: {', '.join(texts)}"
