"""TorchRec's default enumerator, which lists options only when something asks for them."""

from collections.abc import Sequence

import torch
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import ShardingOption

from shardwise.formats.torchrec_plans.objects import Sharder


class LazyEnumerator(EmbeddingEnumerator):
    """Stands in when no enumerator is given. Listing every shard takes minutes on a large cluster.

    The search needs no such list. TorchRec's hash of a planner's inputs does.
    """

    _expected: tuple[torch.nn.Module, list[Sharder]] | None = None

    def expect(self, module: torch.nn.Module, sharders: Sequence[Sharder]) -> None:
        """Take note of what is being planned, in case its options are asked for."""
        self._expected = module, list(sharders)

    def meet_sharders(self) -> None:
        """Get ready for `populate_estimates`, which knows only sharders that `enumerate` met."""
        if self._expected:
            self.enumerate(torch.nn.Module(), self._expected[1])

    @property
    def last_stored_search_space(self) -> list[ShardingOption] | None:
        """The options of what was last planned."""
        return self.enumerate(*self._expected) if self._expected else None
