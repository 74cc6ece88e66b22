"""The proven gap and the planning time, under Shardwise's cost model and default settings.

python -m benchmarks.gap [FILE ...]
"""

import statistics

import shardwise as sw
from benchmarks.cases import chosen, parser_for, timed


def main():
    print("| case | tables | step ms, estimated | bound ms | gap | seconds, measured |")
    print("|---|--:|--:|--:|--:|--:|")
    gaps = []
    for case in chosen(parser_for(__doc__).parse_args()):
        plan, seconds = timed(sw.plan, case.model(), case.cluster())
        gaps.append(plan.gap)
        figures = f"{plan.step_ms:.3f} | {plan.bound_ms:.3f} | {plan.gap:.2%} | {seconds:.1f}"
        print(f"| {case.name} | {len(plan.tables):,} | {figures} |", flush=True)
    print(f"\nGap: median {statistics.median(gaps):.2%}, worst {max(gaps):.2%}.")


if __name__ == "__main__":
    main()
