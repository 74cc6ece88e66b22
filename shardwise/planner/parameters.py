"""The constants that tune the search and the bound, by stage. None can make a bound untrue.

Shares are of the tables' part of the step, unless said otherwise. Work is counted, not timed, in
units of about a millisecond on a server core.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Enumeration:
    """Which options are costed."""

    #: So many of the largest distinct tables are tried under every number of column shards.
    large_tables: int = 64
    #: The most mixes of layouts that are kept for the tables of one `group` rule.
    most_group_options: int = 256
    #: Memory is ample, and offloading left out, while the mean rank is no fuller than this.
    ample_share: float = 0.6


@dataclass(frozen=True)
class Effort:
    """How much work a search gets, and how it is shared out."""

    #: The seed of every random choice.
    seed: int = 0
    #: The work of one call to NumPy, and of one pass over one number.
    call_work: float = 0.005
    cell_work: float = 2.5e-6
    #: The work of a search: a base, so much for each item, and a cap.
    work: tuple[float, float, float] = (1300, 1.6, 3000)
    #: The cap for each item, which spares the smallest models.
    most_item_work: float = 150
    #: The first starts have shards up to these multiples of the relaxation's peaks.
    start_heights: tuple[float, ...] = (1.0, 0.5, 1.5)
    #: Where memory binds, a start is rounded again within these shares of it, while that helps.
    spare_fills: tuple[float, ...] = (0.98, 0.95, 0.9, 0.8)
    #: While nothing fits, the relaxation is rounded with these limits, as shares of a device: on
    #: what the mean rank holds, and on the largest shard.
    packable: tuple[tuple[float, float], ...] = ((0.985, 0.2), (0.93, 0.12))
    #: If still nothing fits, options are tried that fill these shares of the devices.
    thrifty_fills: tuple[float, ...] = (0.95, 0.75, 0.0)
    #: For each round, the shares of that work that go to raising the bound, to improving a new
    #: start, and to improving the best plan.
    rounds: tuple[tuple[float, float, float], ...] = ((0.12, 0.08, 0.0), (0.13, 0.08, 0.2))
    #: One more round follows if the gap is still this wide, unless there are more items than this.
    wide_gap_round: tuple[float, float, float] = (0.3, 0.12, 0.15)
    wide_gap: float = 0.03
    wide_gap_items: int = 1000
    #: The shares for one dive of the tree, and for a search under narrower terms.
    dive_share: float = 0.05
    brief_share: float = 0.15
    #: A brief search without dedup is trusted up to this times its bound. Beyond that it becomes a
    #: full one, or with more than `aside_items` items gives no figure.
    aside_gap: float = 1.2
    aside_items: int = 300
    #: The search stops this close to its bound, which is far within the estimates' own error.
    target_gap: float = 0.005
    #: A plan this close to its bound is called optimal.
    optimal_gap: float = 1e-6
    #: The exact program is tried up to so many variables; the second figure while nothing fits.
    exact_size: tuple[int, int] = (160, 2500)
    exact_nodes: int = 2000
    #: Up to so many items, the greedy baselines are run even if their first choices look too slow.
    baseline_items: int = 200
    #: The share of the work that goes to making the best plan plainer.
    plainness_share: float = 0.25


@dataclass(frozen=True)
class Plainness:
    """The preference for plain plans, in shares of the whole step.

    A layout's *oddity* is the sum of its traits' prices. A trait is dropped if that costs less than
    its price, while the plan stays within `most_given_up` of the fastest one found.
    """

    most_given_up: float = 0.01
    #: The table is in host memory.
    offloaded: float = 0.01
    #: The split changes the optimizer's arithmetic, which the user has allowed.
    inexact: float = 0.01
    #: Some rank's shard has no rows.
    empty_shard: float = 0.01
    #: A table of under `small_bytes` is cut up.
    small_cut: float = 0.005
    small_bytes: int = 2**24
    #: Column shards are under `narrow_width` columns wide.
    narrow_shards: float = 0.003
    narrow_width: int = 16
    #: Each column shard after the first.
    further_shard: float = 0.0005
    #: There is one column shard, under a sharding type that is meant for several.
    lone_shard: float = 0.0004
    #: Each of dedup, lookahead and once for each host.
    exchange_trait: float = 0.0002
    #: Any type but table-wise. This is too little for a round of its own, and only breaks ties.
    not_table_wise: float = 0.00005
    #: Traits are dropped in rounds, each of which takes the changes that are worth this much.
    round_floors: tuple[float, ...] = (0.002, 0.0001)
    #: The fullest rank is held to these multiples of the mean rank's memory, tried in turn. That is
    #: worth `uneven_memory`, unless no rank is fuller than `roomy_share`.
    even_memory: tuple[float, ...] = (1.4, 1.8)
    uneven_memory: float = 0.004
    roomy_share: float = 0.3


@dataclass(frozen=True)
class Score:
    """The terms and the soft peaks of `search/score.py`."""

    #: The weight of a phase that is hidden.
    hidden_weight: float = 0.02
    #: The share that a whole device on the fullest rank is worth.
    memory_weight: float = 0.001
    #: The weight of the items' mean oddity, which breaks ties while the fastest plan is sought.
    oddity_weight: float = 1.0
    #: How many steps it costs to overflow by a whole device.
    overflow_penalty: float = 30.0
    #: A short phase's soft peak is as wide as if the phase took this share of the longest.
    least_peak: float = 0.05
    #: The least softness of memory's peak, as a share of a device.
    memory_softness: float = 0.02
    #: A path that is shorter than the longest by about this share still prices its phases.
    path_softness: float = 0.02


@dataclass(frozen=True)
class Placing:
    """Placing shards greedily, largest first."""

    placing_softness: float = 0.25
    #: What a device's memory is worth in each attempt, until one fits.
    placing_memory_weights: tuple[float, ...] = (0.0, 0.3)


@dataclass(frozen=True)
class Balancing:
    """Evening out the load by exchanging shards between ranks."""

    #: The numbers that a round weighs: in balancing, and in the repair after a reinsertion.
    exchange_cells: int = 60_000
    repair_cells: int = 30_000
    #: The fewest and the most shards that a pair draws.
    exchange_shards: tuple[int, int] = (5, 11)
    #: The penalty for overflow, times the softness: it grows as the rounds get sharper.
    exchange_overflow_penalty: float = 0.2
    #: The least chance that the shards of a rare span take part in a round.
    least_chance: float = 0.3
    #: The rounds of one balancing: a base, so many for each shard, and a cap.
    balance_rounds: tuple[int, float, int] = (12, 0.07, 200)
    #: The softness of its first round and of its last.
    balance_softness: tuple[float, float] = (0.03, 0.001)


@dataclass(frozen=True)
class Reinsertion:
    """Taking a few items out of a plan and putting them back."""

    search_softness: float = 0.008
    #: The mean share by which a worse plan is still accepted, at the start.
    temperature: float = 0.002
    #: The fewest and the most items that are taken out.
    items_freed: tuple[int, int] = (2, 10)
    #: How often all the items that bring a rare fixed cost are taken out, and must avoid it.
    shun_chance: float = 0.05
    #: How many options are tried for an item, and how many of those are its present one.
    candidates: int = 10
    present_candidates: int = 2
    #: How much the price of memory varies. During overflow it is drawn from a range, in steps.
    price_jitter: float = 0.3
    overflow_prices: tuple[float, float] = (0.01, 100.0)
    #: The beam holds about so many numbers, within these breadths.
    beam_cells: int = 12_000
    beam: tuple[int, int] = (2, 40)
    #: The range from which the softness of partial plans is drawn.
    beam_softness: tuple[float, float] = (0.02, 0.3)
    #: A rank's harm is multiplied by up to one plus this, so that repeated candidates differ.
    placing_jitter: float = 2.0
    #: A round of exchanges follows for every so many shards in the plan, up to so many rounds.
    shards_per_repair: int = 30
    repair_rounds: int = 3


@dataclass(frozen=True)
class Relaxing:
    """The linear relaxation that gives the bound."""

    #: Ranks that get the hottest row blocks form a pool if those take this much more than the mean.
    uneven_blocks: float = 0.02
    #: The most pools, and the most options times pools squared.
    most_pools: int = 8
    pool_cells: int = 1_500_000
    #: So many table classes are blocks of their own, and the rest share so many.
    single_blocks: int = 40
    shared_blocks: int = 8
    #: Columns are added until the program is this close to its bound, or for so many rounds.
    pricing_gap: float = 6e-4
    most_pricings: int = 25
    #: So many columns are kept once there are twice as many.
    kept_columns: int = 150
    #: How often a node is solved again with further rows on mean heights, and for what work.
    cut_rounds: int = 3
    node_work: float = 60
    #: An item below this share is rounded at random, and a larger one to the nearest.
    rounded_share: float = 0.002


@dataclass(frozen=True)
class Branching:
    """Splitting the nodes of the bound's tree."""

    #: The least promise for which a node is split at all; for which a dive goes on; and for which
    #: no tier split is looked for.
    least_promise: float = 3e-4
    dive_promise: float = 0.004
    sure_promise: float = 0.02
    #: A peak is split this share of the way down from the shard that overtops it.
    level_slack: float = 0.1
    #: The share of a split item's difference in load that making it whole is expected to cost.
    count_promise: float = 0.3
    #: In tiers: what a device of overflow costs beyond memory's price; how many shard sizes are
    #: looked at in each phase; and how many counts are then weighed.
    tier_memory_price: float = 0.1
    tier_sizes: int = 4
    tier_trials: int = 3
    #: Both are multiplied by this for a node that no other split is found for.
    last_effort: int = 6
    #: A smaller top tier is preferred if it keeps this share of the promise.
    tier_share: float = 0.6
    #: Beyond so many shard types, those are merged whose mix of phases agrees to one in so many.
    tier_columns: int = 60
    tier_directions: int = 12


@dataclass(frozen=True)
class Replanning:
    """Trading step time against bytes moved."""

    #: Migration costs, as multiples of the one at which a fresh plan's gain just pays for its move.
    migration_prices: tuple[float, ...] = (4096, 256, 64, 24, 12, 6, 3.5, 2, 1.2, 0.7, 0.3, 0.03)
    #: The same, for the search that starts from the fresh plan and takes back needless moves.
    returning_prices: tuple[float, ...] = (0.1, 0.3, 0.7, 1.2)
    #: The work at each: a base, so much for each item, and a cap.
    replanning_work: tuple[float, float, float] = (40, 0.6, 300)
    #: When one price adds this share of a fresh plan's bytes, these parts of it are tried too.
    leap: float = 0.08
    leap_steps: tuple[float, ...] = (0.3, 0.6)
    #: With no terms given, nothing moves for less than this share of the whole step.
    least_gain: float = 0.03
    #: With no terms given, a move brings at least this share of the best gain. Beyond that, the
    #: whole of the fastest plan's move is taken to be worth the share `move_worth` of its gain.
    least_recovery: float = 0.9
    move_worth: float = 0.4


ENUMERATION = Enumeration()
EFFORT = Effort()
PLAINNESS = Plainness()
SCORE = Score()
PLACING = Placing()
BALANCING = Balancing()
REINSERTION = Reinsertion()
RELAXING = Relaxing()
BRANCHING = Branching()
REPLANNING = Replanning()
STAGES = (
    ENUMERATION,
    EFFORT,
    PLAINNESS,
    SCORE,
    PLACING,
    BALANCING,
    REINSERTION,
    RELAXING,
    BRANCHING,
    REPLANNING,
)
