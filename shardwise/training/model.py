"""The sharded model: the user's module around sharded collections, with what updates them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.distributed.types import ShardedModule, ShardingEnv, ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer

from shardwise.common.errors import InputError
from shardwise.core.plan import Plan
from shardwise.formats.collections import find_collections
from shardwise.kernels.autograd import ordinary_tensors
from shardwise.kernels.bags import stock
from shardwise.kernels.bags.exchange import sharding_env
from shardwise.kernels.collection import ShardedCollection
from shardwise.kernels.collection_kinds import sharded_class, wrapped
from shardwise.kernels.compile import mark_ids_dynamic
from shardwise.kernels.local_shards import plain_key, unwrap
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.tables.initial_weights import NoDraws, shared_seed
from shardwise.kernels.tables.module import Move, require_no_move
from shardwise.kernels.torch_private import own_children, share_forward_hooks
from shardwise.training import plan_checks
from shardwise.training.dense import dense_modules, materialize
from shardwise.training.module_configs import Configs, tables_path
from shardwise.training.optim.averaging import GradientAverager, copy_from_first_rank
from shardwise.training.optim.fused_optimizer import TablesOptimizer
from shardwise.training.optim.updates import Updates


class ShardedModel(DistributedModelParallel):
    """A `DistributedModelParallel` that can rebuild its collections under another plan."""

    #: Shardwise's plan and the tables' optimizer, in place of TorchRec's properties.
    plan: Plan = None  # type: ignore[assignment]
    fused_optimizer: CombinedOptimizer = None

    def __init__(
        self,
        module: nn.Module,
        plan: Plan,
        collection_configs: Configs,
        mesh: Mesh,
        compile: bool,
        data_parallel_wrapper: DataParallelWrapper | None,
        env: ShardingEnv | None,
    ) -> None:
        self.mesh, self.collection_configs = mesh, collection_configs
        collections: dict[str, ShardedCollection] = {}
        self.updates = Updates(mesh, collections)
        found = {tables_path(each): each for each in find_collections(module)}
        originals = {path: each.module for path, each in found.items()}
        on_meta = any(p.is_meta for each in originals.values() for p in each.state_dict().values())
        seed = shared_seed(mesh.group, on_meta)
        for path, original in originals.items():
            state = dict((*original.named_parameters(), *original.named_buffers()))
            frozen = {key.split(".")[-2] for key, each in state.items() if not each.requires_grad}
            built = self._built(path, plan, frozenset(frozen))
            built.store.fill(state, seed)
            collections[path] = built.train(original.training)
        with ordinary_tensors(recording=False):
            whole = {each.path: wrapped(each, collections[path]) for path, each in found.items()}
        super().__init__(
            _replace(module, whole),
            env or sharding_env(mesh),
            mesh.device,
            ShardingPlan({}),
            sharders=[],
            init_data_parallel=False,
            init_parameters=False,
            data_parallel_wrapper=data_parallel_wrapper,
        )
        self.plan, self.collections = plan, collections
        stock.forget_collections(self)
        self.tables_optimizer = TablesOptimizer(
            lambda: {p: c.store for p, c in collections.items()}
        )
        self.fused_optimizer = CombinedOptimizer([self.tables_optimizer])
        #: Takes back what the latest `TrainPipeline` has sent ahead.
        self.drain_pipeline: Callable[[], None] = lambda: None
        self._has_wrapper = data_parallel_wrapper is not None
        self._compiled = torch.compile(ShardedModel.forward, fullgraph=True) if compile else None
        #: Whether the ranks keep equal buffers, and whether training may have parted them.
        self._shares_buffers = self._buffers_differ = False

    def init_data_parallel(self) -> None:
        """Start averaging the dense gradients, unless that has begun. Call it on every rank."""
        if self.updates.averager:
            return
        if not self._has_wrapper:
            materialize(self.module, self.device)
        dense, group = list(self.dense_parameters().values()), self.mesh.group
        if not self._has_wrapper:
            copy_from_first_rank([*dense, *(buffers := self._dense_buffers())], group)
            self._shares_buffers = bool(buffers)
        if dense and not self.plan.model.inference:
            on_gradient = self.updates.reached_dense
            self.updates.averager = GradientAverager(
                dense, group, on_gradient, not self._has_wrapper
            )
            if self._has_wrapper and any(each.requires_grad for each in dense):
                super().init_data_parallel()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        updates, averager = self.updates, self.updates.averager
        if torch.compiler.is_compiling():
            if averager:  # For good: DDP cannot be traced, nor pick up again after missed steps.
                averager.active = True
            return self.module(*args, **kwargs)
        # Running statistics follow each rank's own batches. DDP, too, evaluates with rank 0's.
        if self._buffers_differ and not self.module.training:
            with ordinary_tensors(recording=False):
                copy_from_first_rank(self._dense_buffers(), self.mesh.group)
        self._buffers_differ = self._shares_buffers and self.module.training
        updates.in_forward = True
        try:
            if self._compiled:
                mark_ids_dynamic((args, kwargs))
                output = self._compiled(self, *args, **kwargs)
            elif averager and averager.active:
                output = self.module(*args, **kwargs)
            else:
                output = super().forward(*args, **kwargs)
        finally:
            updates.in_forward = False
        if torch.is_grad_enabled():
            updates.after_forward(output)
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without averaging them, as DDP's `no_sync` does.

        The first backward pass outside it averages them all. Tables that update in the backward
        pass do so then, once.
        """
        wrapper = stock.wrapped_root(self)
        with self.updates.no_sync(), getattr(wrapper, "no_sync", contextlib.nullcontext)():
            yield

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the dense gradients, and drop those that the tables hold."""
        self.updates.drop_gradients()
        super().zero_grad(set_to_none)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield the user's modules under "module", as DDP does, and TorchRec's tools expect."""
        if stock.wrapped_root(self) is not self.module:
            yield from super().named_modules(memo, prefix, remove_duplicate)
        else:
            yield prefix, self
            inner = f"{prefix}.module".lstrip(".")
            yield from self.module.named_modules(memo, inner, remove_duplicate)

    def _apply(self, fn: Move, recurse: bool = True) -> Self:
        """Refuse a move before the dense layers have made it. torch has no other hook for `to`."""
        require_no_move(fn, self.device)
        return super()._apply(fn, recurse)

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters outside the tables and their collision maps, by name."""
        sharded = (each for each in self.module.modules() if isinstance(each, ShardedModule))
        tables = {id(p) for each in sharded for p in each.parameters()}
        return {name: p for name, p in self.named_parameters() if id(p) not in tables}

    def _dense_buffers(self) -> list[torch.Tensor]:
        modules = dense_modules(self.module)
        return list(dict.fromkeys(b for _, each in modules for b in each.buffers(recurse=False)))

    def check(self, plan: Plan) -> Plan:
        """Return `plan`, costed again if edited, or raise unless this model can move to it now."""
        plan = plan_checks.require_plan(plan)
        if self.updates.held_rules():
            raise InputError(
                "the tables hold gradients that no update has used, which a move would lose. "
                "Finish the step first, or drop them with zero_grad()."
            )
        plan = plan_checks.checked(plan, self.collection_configs, self.mesh)
        for path, collection in self.collections.items():
            if not collection.movable and self.changes(path, plan):
                raise InputError(
                    f"the {collection.collection_config.kind.facts.title} tables of {path} cannot "
                    "change while they run. Keep their layout, or save a checkpoint and load it."
                )
        return plan

    def changes(self, path: str, plan: Plan) -> bool:
        """Return whether `plan` would build the collection at `path` otherwise than it is."""
        config, kind = self.collection_configs[path], self.device.type
        new_wire = not config.codecs and plan.model.wire_dtype != self.plan.model.wire_dtype
        placements = config.placements(plan, kind)
        # A cached kernel is built either for the prefetch pipeline or for the others.
        cached = any(each.layout.cache_fraction for each in placements.values())
        new_cache = cached and len({p.model.pipeline == "prefetch" for p in (plan, self.plan)}) > 1
        return new_wire or new_cache or placements != config.placements(self.plan, kind)

    def build(self, path: str, plan: Plan) -> ShardedCollection:
        """Return the collection at `path` under `plan`, neither initialised nor installed."""
        old = self.collections[path]
        return self._built(path, plan, old.store.frozen()).train(old.training)

    def _built(self, path: str, plan: Plan, frozen: frozenset[str]) -> ShardedCollection:
        config = self.collection_configs[path]
        frozen = frozen if config.trains else frozenset(config.tables)
        with NoDraws(), ordinary_tensors(recording=True):
            built = sharded_class(config)(config, plan, self.mesh, frozen, self.updates)
        store = built.store
        built.fused_optimizer = CombinedOptimizer([TablesOptimizer(lambda: {"": store})])
        return built

    def install(self, collections: Mapping[str, ShardedCollection], plan: Plan) -> None:
        """Put built collections in the place of the present ones."""
        root = _replace(self.module, collections)
        if "" in collections:
            stock.set_root(self, root)
        for path, collection in collections.items():
            self.collections[path].retire(collection)
        self.collections.update(collections)
        self.plan = plan


def sharded_model(sharded: nn.Module) -> ShardedModel:
    """Return what `shard` made, also from inside torch.compile, or raise `InputError`."""
    model = unwrap(sharded)
    if not isinstance(model, ShardedModel):
        raise InputError(f"a {type(model).__name__} is not sharded. Pass what shard() returned.")
    return model


def _replace(root: nn.Module, by_path: Mapping[str, nn.Module]) -> nn.Module:
    """Return `root` with these submodules, which take over the old ones' names and hooks."""
    new = {}
    for path, module in root.named_modules():
        if (key := plain_key(path)) in by_path:
            new[id(module)] = by_path[key]
            share_forward_hooks(module, by_path[key])
    if "" in by_path:
        return by_path[""]
    for parent in list(root.modules()):
        for name, child in own_children(parent).items():
            own_children(parent)[name] = new.get(id(child), child)
    return root
