"""`strata-triton plan`."""

from __future__ import annotations

import json
from typing import Any

from ..modelfile import open_model
from ..runtime.options import LoadOptions
from ..sizes import size_text
from .arguments import Json, ModelName, with_loading_flags


@with_loading_flags
def plan(model: ModelName, as_json: Json = False, **loading: Any) -> None:
    """Show where a model would go, without loading it. With --vram, the card need not be here."""
    options, file = LoadOptions(**loading), open_model(model)
    from ..runtime.preview import preview

    report = preview(file, options)
    print(json.dumps(report, indent=2) if as_json else _table(report))


def _table(report: dict[str, Any]) -> str:
    def row(name: str, size: int, note: str = "") -> str:
        return f"{name.replace('_', ' ').replace('kv', 'KV'):22}{size_text(size):>11}  {note}".rstrip()

    def share(name: str) -> str:
        return f"{report[name]:,} of {report['experts']:,} ({report[name] / report['experts']:.0%})"

    notes = {"experts": share("expert_slots"), "pinned_experts": share("pinned_experts")}
    if report["borrowed_bytes"]:
        notes["experts"] += f"; a prompt borrows up to {size_text(report['borrowed_bytes'])}"
    lines = [f"{report['device']}, a context of {report['context']:,}, chunks of {report['prefill']:,}", ""]
    budget = f"of {size_text(report['vram_budget'])}, and a reserve of {size_text(report['vram_reserve'])} stays free"
    if report["mapped_bytes"]:
        budget = f"of which {size_text(report['mapped_bytes'])} are used in the mapped file"
    for memory, note in [("vram", budget), ("ram", f"with a headroom of {size_text(report['ram_headroom'])}")]:
        lines.append(row("Device" if memory == "vram" else "Host", report[f"{memory}_bytes"], note))
        lines += [row(f"  {name}", size, notes.get(name, "")) for name, size in report[memory].items()]
    return "\n".join([*lines, row("Only in the file", report["file_bytes"], share("file_experts"))])
