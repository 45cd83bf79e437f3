"""Run strata_triton and llama.cpp on one GPU, and write results.json, results.md and layer.svg."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from expert_layer import PAIRS, Layer, floor_microseconds, peer_microseconds
from llama_peer import BATCH
from synth_model import MODELS

from strata_triton import StrataError
from strata_triton import device as devices
from strata_triton.kernels.tuning.workload import SKEW
from strata_triton.support.settings import PATHS

HERE = Path(__file__).parent
TABLE_LENGTHS = [1, 4, 512, 4096]
PLOT_LENGTHS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
Results = dict[str, Any]


def python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def whole_model(name: str, args: argparse.Namespace) -> Results:
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        model, ids = Path(scratch, f"{name}.gguf"), Path(scratch, "ids.npy")
        python(HERE / "synth_model.py", model, "--model", name, "--ids", ids)
        peer = python(HERE / "llama_peer.py", model, "--lib", args.lib, "--bindings", args.lib, "--ubatch", args.ubatch)
        ours = python("-m", "strata_triton", "bench", model, "--ids", ids, "--device", args.device, "--json")
    print(peer, ours, sep="", end="", file=sys.stderr, flush=True)
    return {"strata_triton": json.loads(ours), "llama.cpp": json.loads(peer)}


def layers(args: argparse.Namespace) -> Results:
    """The first two pairs are also plotted, and timed on every path."""
    results: Results = {"layer": {}, "paths": []}
    device = devices.resolve(args.device)
    for index, pair in enumerate(args.pairs):
        print(pair, file=sys.stderr, flush=True)
        lengths = PLOT_LENGTHS if index < 2 else TABLE_LENGTHS
        peer = peer_microseconds(args.lib, pair, lengths)
        with devices.using(device):
            layer = Layer(pair, device)
            results["layer"][pair] = {
                tokens: {
                    "strata_triton": layer.microseconds(tokens),
                    "llama.cpp": peer[tokens],
                    "floor": floor_microseconds(pair, tokens, args.terabytes, args.teraflops),
                }
                for tokens in lengths
            }
            results["paths"] += [
                {"pair": pair, "tokens": tokens, "routing": "skewed" if skew else "uniform"}
                | {path: layer.microseconds(tokens, path, skew) for path in ("auto", *PATHS)}
                for tokens in TABLE_LENGTHS * (index < 2)
                for skew in (0, SKEW)
            ]
    return results


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def number(value: float) -> str:
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def layer_tables(results: Results) -> list[str]:
    def cell(times: dict[str, float]) -> str:
        ours, peer = times["strata_triton"], times["llama.cpp"]
        return f"{number(ours)} / {number(peer)} = **{peer / ours:.2f}x**"

    rows = [[pair, *(cell(times[n]) for n in TABLE_LENGTHS)] for pair, times in results["layer"].items()]
    sections = ["One layer, microseconds: ours / llama.cpp's."]
    sections.append(table(["Gate and up / down", "1 token", "4", "512", "4,096"], rows))
    names = ["auto", *reversed(PATHS)]
    rows = [
        [row["pair"], f"{row['tokens']:,}", row["routing"], *(number(row[name]) for name in names)]
        + [f"{row['auto'] / min(row[name] for name in PATHS):.2f}"]
        for row in results["paths"]
    ]
    return [*sections, table(["Types", "Tokens", "Routing", *names, "auto / best forced"], rows)]


def model_row(name: str, runs: Results) -> list[str]:
    ours, peer = ([run["decode_tok_s"], *run["prompt_tok_s"].values()] for run in runs.values())
    speeds = [f"{number(a)} / {number(b)} = **{a / b:.2f}x**" for a, b in zip(ours, peer, strict=True)]
    return [f"`{name}`", *speeds, " / ".join(f"{run['vram_mib'] or 0:,}" for run in runs.values())]


def report(results: Results) -> str:
    sections = [results["device"]]
    if rows := [model_row(name, runs) for name, runs in results["models"].items()]:
        sections.append("Whole models, tokens per second: ours / llama.cpp's.")
        sections.append(table(["Model", "Decode", "Prompt 512", "Prompt 4,096", "VRAM, MiB"], rows))
    return "\n\n".join(sections + (layer_tables(results) if "layer" in results else [])) + "\n"


def plot(results: Results, path: Path) -> None:
    pairs = list(results["layer"].items())[:2]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, len(pairs), figsize=(10, 4), sharey=True, squeeze=False, layout="constrained")
    for panel, (pair, times) in zip(axes[0], pairs, strict=True):
        for name, style in [("llama.cpp", "C1s-"), ("strata_triton", "C0o-"), ("floor", "k:")]:
            panel.loglog(list(times), [row[name] for row in times.values()], style, label=name, markersize=4)
        panel.set_xticks(PLOT_LENGTHS[::2], map(str, PLOT_LENGTHS[::2]))
        panel.set_xticks([], minor=True)
        panel.set(title=pair, xlabel="tokens")
        panel.grid(alpha=0.3)
    axes[0, 0].set_ylabel("microseconds per layer")
    axes[0, 0].legend()
    figure.suptitle(f"One Flash-Next expert layer on {results['device']}")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lib", type=Path, required=True, help="the folder that llama_build.sh made")
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder for the three files")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--pairs", type=str.upper, nargs="+", default=PAIRS, help="such as IQ3_XXS/IQ4_NL")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["qwen3-30b"], help="each must fit in VRAM")
    parser.add_argument("--ubatch", type=int, default=BATCH, help="prompt tokens in a pass of llama.cpp's")
    parser.add_argument("--no-model", action="store_true", help="skip the whole models")
    parser.add_argument("--no-layer", action="store_true", help="skip the single expert layers")
    parser.add_argument("--scratch", type=Path, help="where to write a model (14 to 64 GB), such as /dev/shm")
    parser.add_argument("--terabytes", type=float, default=3, help="per second, for the floor; an H100's by default")
    parser.add_argument("--teraflops", type=float, default=800, help="likewise")
    args = parser.parse_args()
    args.lib = args.lib.resolve()
    if not (args.no_layer or (args.lib / "ggml_ffn").exists()):
        parser.error(f"{args.lib} has no ggml_ffn; build it with llama_build.sh")
    try:
        device = devices.resolve(args.device)
    except StrataError as error:
        parser.error(str(error))
    if device.type == "cpu":
        parser.error("this benchmark needs a GPU")
    args.out.mkdir(parents=True, exist_ok=True)
    # The models come first, while this process holds no VRAM that would be counted.
    names = [] if args.no_model else args.models
    results = {"models": {name: whole_model(name, args) for name in names}}
    results |= ({} if args.no_layer else layers(args)) | {"device": devices.name_and_driver(device)[0]}
    (args.out / "results.json").write_text(json.dumps(results, indent=1))
    (args.out / "results.md").write_text(text := report(results))
    print(text)
    if not args.no_layer:
        plot(results, args.out / "layer.svg")


if __name__ == "__main__":
    main()
