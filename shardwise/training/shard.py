"""`shard`, which turns a module and a plan into a `DistributedModelParallel`."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.distributed.types import ModuleSharder, ShardedModule, ShardingEnv, ShardingPlan

from shardwise.common.errors import InputError, some, suggest
from shardwise.core.plan import Plan
from shardwise.estimators.costing import refresh
from shardwise.formats.modules import find_collections
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.kernels.building import build_collection
from shardwise.kernels.collection import ShardedCollection
from shardwise.kernels.collection_kinds import require_runnable, sharded_class, wrapped
from shardwise.kernels.compiled import enrol, mark_ids_dynamic
from shardwise.kernels.config import (
    CollectionConfig,
    check_plan,
    read_collection_configs,
    tables_path,
)
from shardwise.kernels.local_shards import plain_key
from shardwise.kernels.logs import silence_upstream_logs
from shardwise.kernels.outputs import ordinary_tensors
from shardwise.kernels.site import Site, find_site
from shardwise.kernels.tables.initial_weights import NoDraws, shared_seed
from shardwise.kernels.torch_private import own_children
from shardwise.kernels.torchrec_sharders import read_sharders
from shardwise.runtime.private import model_parallel
from shardwise.training.dense import materialize
from shardwise.training.optim.options import option_names
from shardwise.training.optim.updates import Updates


def shard(
    module: nn.Module,
    plan: Plan,
    *,
    device: torch.device | str | None = None,
    data_parallel: bool = True,
    compile: bool = False,
    process_group: dist.ProcessGroup | None = None,
    env: ShardingEnv | None = None,
    sharders: Sequence[ModuleSharder[Any]] | None = None,
    data_parallel_wrapper: DataParallelWrapper | None = None,
    init_data_parallel: bool = True,
    init_parameters: bool = True,
    **optimizer_options: Any,
) -> nn.Module:
    """Spread the tables of `module` over the ranks as `plan` says. Call it on every rank.

    Collections inside `module` are replaced in place. Weights are kept, and those on the meta
    device are drawn from rank 0's seed. Every table trains during the backward pass, on the mean
    of the ranks' gradients: by the optimizer that `apply_optimizer_in_backward` gave it, or else by
    its sharder's, or else by the plan's.

    Args:
        module: The unsharded model.
        plan: Where each table goes.
        device: This rank's device, which becomes the current one. By default it is the current
            GPU if the process group uses NCCL, and otherwise the CPU.
        data_parallel: False leaves the dense part as it is, for FSDP2.
        compile: Whether the forward pass runs as one graph of torch.compile.
        process_group: The ranks that share the model. By default, all.
        env: TorchRec's `ShardingEnv`, in place of `process_group`.
        sharders: TorchRec's sharders, for their `fused_params` and their codecs.
        data_parallel_wrapper: Wraps the dense part, and then averages its gradients.
        init_data_parallel: False puts off the averaging until `init_data_parallel()` is called.
        init_parameters: False leaves dense parameters on the meta device until then, or for the
            wrapper to initialise.
        **optimizer_options: Such as `lr` and `eps`, for tables with no optimizer of their own.

    Returns:
        A `DistributedModelParallel`, whose `plan` is Shardwise's.

    Raises:
        InputError: On every rank, if an argument is wrong, if the plan does not suit the module or
            the ranks, or if the ranks' plans differ.
    """
    silence_upstream_logs()
    site = find_site(env, process_group, device)
    collection_configs: dict[str, CollectionConfig] = {}

    def check() -> Plan:
        _require_plan(plan)
        _require_known(optimizer_options)
        if data_parallel_wrapper is not None:
            _require_usable(data_parallel_wrapper, data_parallel)
        for found in find_collections(module):
            require_runnable(found)
        settings = read_sharders(module, sharders or ())
        collection_configs.update(
            read_collection_configs(module, plan.model, optimizer_options, settings)
        )
        return _checked(plan, collection_configs, site)

    plan = agree(check, site.group)
    model = ShardedModel(module, plan, collection_configs, site, compile, data_parallel_wrapper)
    if data_parallel and init_parameters:
        materialize(model.module, site.device)
    if data_parallel and init_data_parallel:
        model.init_data_parallel()
    return model


def agree(check: Callable[[], Plan], group: dist.ProcessGroup) -> Plan:
    """Run `check` on every rank, and return its plan.

    Every rank raises if `check` fails on any of them, or if their plans differ.
    """
    plan = run_or_fail_on_all_ranks(check, group)
    optimizers = [plan.model.optimizer_of(table) for table in plan.model.tables]
    settings = plan.cluster.ranks_per_host, plan.model.wire_dtype, plan.model.pipeline
    what_runs = (plan.tables, settings, optimizers)
    digests = all_gather_objects(hashlib.sha256(repr(what_runs).encode()).digest(), group)
    if others := [str(rank) for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise InputError(
            f"rank {some(others)} holds a different plan from rank 0. "
            "Plan once, and load the same file on every rank."
        )
    return plan


class ShardedModel(DistributedModelParallel):
    """A `DistributedModelParallel` that can rebuild its collections under another plan."""

    #: Shardwise's plan, in place of the property that gives TorchRec's.
    plan: Plan = None  # type: ignore[assignment]

    def __init__(
        self,
        module: nn.Module,
        plan: Plan,
        collection_configs: dict[str, CollectionConfig],
        site: Site,
        compile: bool,
        data_parallel_wrapper: DataParallelWrapper | None,
    ) -> None:
        self.mesh, self.updates = site, Updates(site.group, site.device)
        found = {tables_path(each): each for each in find_collections(module)}
        originals = {path: each.module for path, each in found.items()}
        on_meta = any(p.is_meta for each in originals.values() for p in each.state_dict().values())
        seed, collections = shared_seed(site.group, on_meta), {}
        for path, original in originals.items():
            built = self._built(collection_configs[path], plan, site, path)
            built.fill(dict((*original.named_parameters(), *original.named_buffers())), seed)
            collections[path] = built.train(original.training)
        with ordinary_tensors(recording=False):
            whole = {each.path: wrapped(each, collections[path]) for path, each in found.items()}
        super().__init__(
            _replace(module, whole),
            site.env,
            site.device,
            _torchrec_plan(collections),
            sharders=[],
            init_data_parallel=False,
            init_parameters=False,
            data_parallel_wrapper=data_parallel_wrapper,
        )
        self.plan, self.collection_configs, self.collections = plan, collection_configs, collections
        self._note_fp16_gradients()
        self._has_wrapper = data_parallel_wrapper is not None
        self._compiled = torch.compile(ShardedModel.forward, fullgraph=True) if compile else None

    def init_data_parallel(self) -> None:
        """Start averaging the dense gradients, unless that has begun. Call it on every rank."""
        if self.updates.averager:
            return
        if not self._has_wrapper:
            materialize(self.module, self.device)
        dense = list(self.dense_parameters().values())
        if dense and not self.plan.model.inference:
            self.updates.average(dense, active=not self._has_wrapper)
            if self._has_wrapper and any(each.requires_grad for each in dense):
                super().init_data_parallel()

    def _note_fp16_gradients(self) -> None:
        """Tell the updates whether any gradient travels in FP16, which clips an overflow."""
        registries = (each.qcomm_codecs_registry or {} for each in self.collections.values())
        types = {codecs.backward.quantized_dtype for each in registries for codecs in each.values()}
        self.updates.set_wire(clips=torch.float16 in types)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        averager = self.updates.averager
        if torch.compiler.is_compiling():
            if averager:  # For good: DDP cannot be traced, nor pick up again after missed steps.
                averager.active = True
            return self.module(*args, **kwargs)
        if self._compiled:
            mark_ids_dynamic((args, kwargs))
            output = self._compiled(self, *args, **kwargs)
        elif averager and averager.active:
            output = self.module(*args, **kwargs)
        else:
            output = super().forward(*args, **kwargs)
        if torch.is_grad_enabled():
            self.updates.after_forward(output)
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients, as DDP's `no_sync` does, those of the tables too.

        The first backward pass outside it averages them all, and updates each table once.
        """
        wrapper = model_parallel.wrapped_root(self)
        with self.updates.no_sync(), getattr(wrapper, "no_sync", contextlib.nullcontext)():
            yield

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the dense gradients, and drop those that the tables hold."""
        self.updates.drop()
        super().zero_grad(set_to_none)

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters outside the tables and their collision maps, by name."""
        sharded = (each for each in self.module.modules() if isinstance(each, ShardedModule))
        tables = {id(p) for each in sharded for p in each.parameters()}
        return {name: p for name, p in self.named_parameters() if id(p) not in tables}

    def check(self, plan: Plan) -> Plan:
        """Return `plan`, costed again if edited, or raise unless this model can move to it now."""
        _require_plan(plan)
        if self.updates.holds_gradients:
            raise InputError(
                "the tables hold gradients that no update has used, which a move would lose. "
                "Finish the step first, or drop them with zero_grad()."
            )
        plan = _checked(plan, self.collection_configs, self.mesh)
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
        built = self._built(self.collection_configs[path], plan, self.mesh, path)
        return built.train(self.collections[path].training)

    def _built(self, *arguments: Any) -> ShardedCollection:
        with NoDraws(), ordinary_tensors(recording=True):
            built = build_collection(*arguments)
            built.train_with(self.updates)
        return built

    def install(self, collections: Mapping[str, ShardedCollection], plan: Plan) -> None:
        """Put built collections in the place of the present ones."""
        root = _replace(self.module, collections)
        if "" in collections:
            model_parallel.set_root(self, root)
        for path, collection in collections.items():
            collection.number = enrol(collection, self.collections[path].number)
            self.collections[path].retire(collection)
        self.collections.update(collections)
        self.plan = plan
        self._note_fp16_gradients()
        model_parallel.set_torchrec_plan(self, _torchrec_plan(self.collections))
        model_parallel.collect_fused_optimizers(self)


def _require_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        raise InputError(
            f"expected a Shardwise plan, not a {type(plan).__name__}. "
            "Pass what plan() or Plan.load() returned."
        )


def _require_known(options: Mapping[str, Any]) -> None:
    known = option_names() | inspect.signature(shard).parameters.keys() - {"optimizer_options"}
    if unknown := [name for name in options if name not in known]:
        raise InputError(
            f"shard() has no keyword {unknown[0]!r}, and the tables' optimizers have no option "
            f"{unknown[0]!r}. {suggest(unknown[0], sorted(known))}"
        )


def _require_usable(wrapper: object, data_parallel: bool) -> None:
    if not hasattr(wrapper, "wrap") or isinstance(wrapper, type):
        raise InputError(
            f"data_parallel_wrapper= is {wrapper!r}. Pass an instance of a DataParallelWrapper."
        )
    if not data_parallel:
        raise InputError("data_parallel=False would leave data_parallel_wrapper= unused. Drop one.")


def _checked(plan: Plan, collection_configs: Mapping[str, CollectionConfig], site: Site) -> Plan:
    plan.validate()
    plan = refresh(plan)
    site.check(plan)
    check_plan(plan, collection_configs, site.device.type)
    for path, config in collection_configs.items():
        placements = config.placements(plan, site.device.type)
        if reason := sharded_class(config).refusal(config, placements):
            raise InputError(
                f"the {config.kind.facts.title} tables of {path} cannot run: {reason}."
            )
    return plan


def _replace(root: nn.Module, by_path: Mapping[str, nn.Module]) -> nn.Module:
    """Return `root` with these submodules, under every name that the old ones had."""
    if "" in by_path:
        return by_path[""]
    new = {
        id(module): by_path[key]
        for path, module in root.named_modules()
        if (key := plain_key(path)) in by_path
    }
    for parent in list(root.modules()):
        for name, child in own_children(parent).items():
            own_children(parent)[name] = new.get(id(child), child)
    return root


def _torchrec_plan(collections: Mapping[str, ShardedCollection]) -> ShardingPlan:
    return ShardingPlan({path: each.module_sharding_plan for path, each in collections.items()})
