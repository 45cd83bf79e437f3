"""Print findings as they come, and sum them up."""

from collections import defaultdict

from .decode_cost import ROLES

_GEMMS = {"_gemm_kernel", "_staged_kernel"}


class Report:
    def __init__(self):
        self._findings = defaultdict(dict)

    def add(self, family, key, finding):
        known = self._findings[family].get(key)
        if known and (known.faults or not finding.faults):
            return
        self._findings[family][key] = finding
        print(_line(family, finding), flush=True)

    def conclude(self, launched, written):
        """Returns the exit code."""
        faults = [
            f"{name} is never launched by the benchmark models"
            for name in sorted(written.difference(*launched.values()))
        ]
        print()
        self._print_costs()
        for family, by_key in self._findings.items():
            findings = by_key.values()
            codes = [finding.code for finding in findings if finding.code]
            errors = [finding.error for finding in findings if finding.error is not None]
            print(
                f"{family}: {len(codes)} binaries, {sum(code.dpas > 0 for code in codes)} with dpas, "
                f"{sum(finding.by_driver for finding in findings)} also built by Level Zero; "
                f"{sum(code.spilled > 0 for code in codes)} spill, and the most scratch is "
                f"{max((code.scratch for code in codes), default=0)} bytes; "
                f"{len(errors)} runs, with errors up to {max(errors, default=0):.1e}"
            )
            faults += [_line(family, finding) for finding in findings if finding.faults]
            unchecked = launched[family] - {name for finding in findings for name in finding.ran}
            faults += [f"{family}: no check in kernels/parity runs {name}" for name in sorted(unchecked)]
        with_dpas = {found.kernel for found in self._findings["battlemage"].values() if found.code and found.code.dpas}
        faults += [f"battlemage: no {name} has dpas" for name in sorted(_GEMMS - with_dpas)]
        print(*faults, f"{len(faults)} faults" if faults else "no faults", sep="\n")
        return int(bool(faults))

    def _print_costs(self):
        by_type = defaultdict(dict)
        for finding in self._findings["battlemage"].values():
            if finding.cost:
                by_type[finding.cost.kind][finding.cost.role] = finding.cost
        print("Battlemage's inner loops, in instructions a byte of weights. It is a static count, and no speed.")
        print(f"{'':8}" + "".join(f"{role:>9}" for role in ROLES) + "   further   dense loads a step, in bytes a lane")
        for kind, costs in by_type.items():
            counts = [f"{costs[role].per_byte:9.1f}" if role in costs else " " * 9 for role in ROLES]
            loads = [f"{count} of {size}" for size, count in sorted(costs["dense"].loads.items(), reverse=True)]
            further = f"{max(cost.further for cost in costs.values()):10.0%}"
            print(f"{kind:8}{''.join(counts)}{further}   {', '.join(loads)}")
        print()


def _line(family, finding):
    facts = "" if finding.error is None else f"{'ran':11} error {finding.error:.1e}"
    if finding.cost:
        facts = f"{'counted':11} {finding.cost.per_byte:.1f} instructions a byte"
    if code := finding.code:
        facts = (
            f"{finding.kernel.strip('_').removesuffix('_kernel'):11} {code.instructions:5} instructions, "
            f"{code.dpas:3} dpas, {code.registers} registers, {code.spilled} bytes spilled"
        )
    return f"{family:11} {finding.subject:62} {facts}" + "".join(f"  FAULT: {fault}" for fault in finding.faults)
