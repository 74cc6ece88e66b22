"""What a replan recovers and moves, beside a fresh plan, when a tenth of the tables triple.

python -m benchmarks.replan [FILE ...]
"""

import random

import shardwise as sw
from benchmarks.cases import CASES, chosen, parser_for, timed
from shardwise.estimators.moves import move_cost


def drifted(model, seed):
    hot = set(random.Random(seed).sample(list(model.by_name), -(-len(model.tables) // 10)))
    tables = [
        t.replace(pooling_factor=3 * t.ids_per_bag) if t.name in hot else t for t in model.tables
    ]
    return model.replace(tables=tables)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print(
        "| case | seed | stale ms | fresh ms | replan ms | of the gain | of the bytes | seconds |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for case in chosen(args, [case for case in CASES if case.name == "t180-16"]):
        old = sw.plan(case.model(), case.cluster())
        for seed in range(args.seeds):
            model = drifted(old.model, seed)
            stale, fresh = sw.evaluate(old, model), sw.plan(model, old.cluster)
            new, seconds = timed(sw.plan, model, old.cluster, previous=old)
            gain = (stale.step_ms - new.step_ms) / (stale.step_ms - fresh.step_ms)
            moved = move_cost(old, new).total_bytes / move_cost(old, fresh).total_bytes
            steps = " | ".join(f"{plan.step_ms:.2f}" for plan in (stale, fresh, new))
            print(
                f"| {case.name} | {seed} | {steps} | {gain:.0%} | {moved:.1%} | {seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
