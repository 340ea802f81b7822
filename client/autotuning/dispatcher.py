"""Carries out the launches of a decorated kernel."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from tiletune.client import hooks, resolver
from tiletune.client.autotuning.config_cache import ConfigCache
from tiletune.client.autotuning.described_misses import MissDescriber
from tiletune.client.autotuning.first_launches import would_be_timed
from tiletune.client.autotuning.kernel import AutotunedKernel
from tiletune.client.autotuning.keys import KeyFunctions, Keys
from tiletune.client.autotuning.launch import Launch
from tiletune.client.autotuning.launcher import Launcher, names_of
from tiletune.client.autotuning.plans import LastLaunch, Outcome, Plan, SettledBucket, fields_of, is_settled
from tiletune.client.autotuning.pruning import Pruning
from tiletune.client.autotuning.untuned import warn_of_faulty_entry, warn_of_saved_default
from tiletune.client.candidates import Candidate
from tiletune.client.device import is_capturing, probe
from tiletune.client.fallbacks import has_fault_on
from tiletune.client.winners.launch_counter import counted
from tiletune.compat.autotuner import AutotunerError, load, tritons_key
from tiletune.compat.dynamo import untraced

Named = dict[str, Any]

_MOST_OUTCOMES = 32
_NO_KEYS = KeyFunctions(lambda *args, **kwargs: None, lambda key: None, lambda key: None)


class Dispatcher:
    """It is apart from the autotuner, whose class may be a library's, with attributes of any name."""

    declaration: AutotunedKernel
    last: LastLaunch
    launch: Callable[..., Any]
    """It takes the grid and then the launch's arguments. `Launcher` writes it."""

    def __init__(self, autotuner: Any, inner: Any, configs: list[Any], pruning: Pruning, is_subclass: bool) -> None:
        self.autotuner, self.inner, self.configs, self.pruning = autotuner, inner, configs, pruning
        self._is_subclass = is_subclass
        self.selector: Callable[..., Any] | None = None
        """What torch.compile is shown as the pruning function."""
        self.describer = MissDescriber(self.forget)
        self.use_cache({})

    def use_cache(self, cache: Any) -> None:
        """A plain dict is copied. Any other mapping stays, and is asked on every launch."""
        self._cache = cache if isinstance(cache, ConfigCache) else ConfigCache(cache if type(cache) is dict else {})
        self.cache = self._cache if type(cache) is dict else cache
        self._cache.users.add(self)
        self.forget()

    def forget(self) -> None:
        self._keys = Keys()
        self._use_keys(_NO_KEYS)

    def learn(self, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]) -> None:
        """Makes later hits like this one quicker."""
        self.launcher.lessons_left = max(0, self.launcher.lessons_left - 1)
        untraced(Dispatcher._spell_out)(self, len(args), kwargs, options)

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool) -> Any:
        """Looks the config up and launches it. After a graph break, Dynamo would compile each function of that."""
        return untraced(Dispatcher._resolve_and_run)(self, args, kwargs, grid, warmup)

    def read(self, last: LastLaunch) -> Any:
        """What a program gets that asks for a launch's config."""
        if (observer := hooks.observer) is not None:
            return observer.config_read(self.declaration, last.config)
        if last.is_untuned:
            warn_of_saved_default(self.declaration)
        return last.config

    def rank(self, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
        """Stands in for a config's time: the lowest is the served one's. It launches nothing."""
        launch, current = self._new_launch(args, kwargs), resolver.current_resolver
        if (observer := hooks.observer) is not None:
            launch.is_carried_out = False
            observer.launching(launch)

        def prepare(candidate: Candidate) -> Callable[[], None]:
            each = launch.config_of(candidate).config
            if each.pre_hook is not None:
                each.pre_hook(self.by_name(args) | kwargs | each.all_kwargs())
            return lambda: load(self.inner.run(*args, **kwargs | {"warmup": True}, **each.all_kwargs()))

        if launch.config_of(current.launch_first(launch.candidates(current), prepare)[0]).config == config:
            return 0.0
        return float("inf") if self._has_fault(launch, config) else 1.0

    def declare(self, own_options: Any, default: Any) -> None:
        workload = self.declaration.workload if hasattr(self, "declaration") else None
        self.declaration = AutotunedKernel(self.autotuner, self.inner, own_options, default)
        self.declaration.workload, self.selector = workload, None
        self.forget()

    def by_name(self, args: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.autotuner.arg_names, args))  # noqa: B905  The keyword would double its time.

    def settled(
        self, plans: Any, key: Hashable, grid: Any, args: tuple[Any, ...], positional: Named, passed: Named
    ) -> Plan:
        """The plan of a new key whose bucket is settled. Raises `LookupError` for any other."""
        plan, outcomes, seen = plans[self._bucket_key(key)]
        if plan is None:
            kwargs = {**passed, "grid": grid, "warmup": False} if passed else {"grid": grid, "warmup": False}
            plan = untraced(Dispatcher._first_of_key)(self, outcomes, seen, key, args, positional, kwargs)
        if len(plans) >= resolver.MOST_REMEMBERED:
            plans.clear()
        plans[key] = plan
        return plan  # type: ignore[no-any-return]

    def _first_of_key(
        self, outcomes: list[Outcome], seen: set[Any] | None, key: Any, args: Any, positional: Named, kwargs: Named
    ) -> Plan:
        """Does what is due for each unrounded key: the pruning, the reset, and a subclass's entry in the cache."""
        pruning, pruned = self.pruning, []
        if outcomes[0].pruned:
            pruned = pruning.early(self.configs, positional, kwargs)
            if pruning.perf_model and pruning.has_model and len(pruned) > 1:
                pruned = pruned + pruning.modelled(pruned, positional, kwargs)
        for outcome in outcomes:
            if outcome.pruned == pruned and outcome.plan[0].__dict__ == outcome.fields:
                break
        else:
            raise LookupError
        if seen is not None and (values := self._ranged_values(key)) not in seen:
            if outcome.reset_with is not None and not is_capturing():
                self._reset(positional, kwargs, outcome.reset_with)
            seen.add(values)
        if self._is_subclass:
            self._show(args, kwargs, outcome.plan[-1])
        return outcome.plan

    def _resolve_and_run(self, args: tuple[Any, ...], passed: dict[str, Any], grid: Any, warmup: bool) -> Any:
        kwargs = {**passed, "grid": grid, "warmup": warmup}
        current, first_launches = resolver.current_resolver, self._cache.first_launches
        launch = (asked := self._launch_of_entry(args, kwargs)) or self._new_launch(args, kwargs)
        is_timed = not (warmup or asked) and first_launches.is_first(launch) and would_be_timed(launch)
        launch.resets = must_reset = is_timed and not is_capturing()
        if (observer := hooks.observer) is not None and not warmup:
            observed = self._new_launch(args, kwargs) if asked else launch
            observed.is_carried_out = not asked
            observer.launching(observed)
        positional = self.by_name(args)

        def prepare(candidate: Candidate) -> Callable[[], Any]:
            nonlocal must_reset
            config = launch.config_of(candidate).config
            options = self._options_of(config, passed)
            if not warmup:
                self.describer.consider(launch, candidate)
                first_launches.note(launch)
                if must_reset:
                    must_reset = False
                    self._reset(positional, kwargs, config.all_kwargs())
                if config.pre_hook is not None:
                    config.pre_hook(positional | kwargs | options)
            return lambda: self.inner.run(*args, **kwargs, **options)

        candidate, binary = current.launch_first([launch.as_lone()] if asked else launch.candidates(current), prepare)
        chosen, is_winner = launch.config_of(candidate), candidate.winner is not None
        self.last = last = LastLaunch(chosen.config, not is_winner and len(launch.allowed) > 1)
        if self._is_subclass and not warmup:
            self._show(args, kwargs, last)
        if observer is not None:
            observer.launched(launch, chosen, is_winner or asked is not None)
        elif not (warmup or candidate.is_stopgap):  # After a warm-up, the key's first launch is still to come.
            self._remember(current, launch, passed, candidate, last)
        return binary

    def _new_launch(self, args: tuple[Any, ...], kwargs: dict[str, Any], pruned: Any = None) -> Launch:
        if (old := self.declaration).is_outdated(self.inner):
            self.declare(old.own_options, old.default_config)
        if not (launch := Launch(self.declaration, args, kwargs, pruned)).allowed:
            raise AutotunerError(f"the pruning function of {self.declaration.name} left no config")
        return launch

    def _launch_of_entry(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch | None:
        """One that may take only the config which the program has put into `cache`, if that is to be honoured."""
        if len(self.configs) < 2 or (config := self._entry(args, kwargs)) is None:
            return None
        if not self._has_fault(launch := self._new_launch(args, kwargs, [config]), config):
            return launch
        warn_of_faulty_entry(launch.kernel, launch.shape, launch.allowed[0].values)
        return None

    def _entry(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        with contextlib.suppress(TypeError):  # A key that cannot be hashed is in no cache.
            if self.cache is not self._cache:
                return self.cache[key] if (key := tritons_key(self.autotuner, args, kwargs)) in self.cache else None
            if self._cache.has_choices:
                return self._cache.choice_for(tritons_key(self.autotuner, args, kwargs))
        return None

    def _has_fault(self, launch: Launch, config: Any) -> bool:
        current, kernel, device = resolver.current_resolver, launch.kernel, probe()
        if not current.has_faults(kernel, device):
            return False
        known = current.winners_for(kernel, launch.shape, device)
        return has_fault_on(kernel, kernel.values_of(config), launch.shape, device, known)

    def _show(self, args: tuple[Any, ...], kwargs: dict[str, Any], last: LastLaunch) -> None:
        if len(self.configs) > 1:
            with contextlib.suppress(TypeError):
                if last.is_untuned:
                    read = functools.partial(self.read, last)
                    self._cache.show_untuned(tritons_key(self.autotuner, args, kwargs), read)
                else:
                    self._cache.show_winner(tritons_key(self.autotuner, args, kwargs), last.config)

    def _reset(self, positional: Named, kwargs: Named, values: Named) -> None:
        self.autotuner.pre_hook({**self.declaration.defaults, **positional, **kwargs, **values}, reset_only=True)

    def _remember(
        self, current: resolver.Resolver, launch: Launch, passed: dict[str, Any], candidate: Candidate, last: LastLaunch
    ) -> None:
        keys, config = self._keys.functions_for(launch.kernel, launch.arguments), last.config
        keys = self.describer.with_layout(keys) if self.describer.is_following else keys
        keys = keys if self.cache is self._cache else self._with_entry(keys)
        if keys.of_launch is not self.key:
            self._use_keys(keys)
        options = self._options_of(config, passed) | {"warmup": False}
        # A config that a pruning function has made goes by the list's last.
        at = next((at for at, each in enumerate(self.configs) if each is config), len(self.configs) - 1)
        count = counted(current.loader.url, candidate, launch.shape) if candidate.bucket else [0]
        plan = config, options, names_of(options), (*options.values(),), at, fields_of(self.configs[at]), count, last
        resolver.remember(current.plans, key := keys.of_launch(*launch.args, **passed), plan)
        self._spell_out(len(launch.args), passed, options)
        has_plain_keys = keys.source is not None and self.key is keys.of_launch
        if has_plain_keys and not self._cache.has_choices and is_settled(launch, candidate, current):
            self._settle(current.plans, keys.of_bucket(key), launch, plan)

    def _use_keys(self, keys: KeyFunctions) -> None:
        self.launcher = launcher = Launcher(self, keys)
        self.key, self._bucket_key, self._ranged_values, _ = keys
        self.launch = launcher.function

    def _spell_out(self, positional: int, passed: dict[str, Any], options: dict[str, Any]) -> None:
        self.launcher.learn(positional, list(passed), options)
        self.launch = self.launcher.function

    def _settle(self, plans: Any, bucket: Hashable, launch: Launch, plan: Plan) -> None:
        pruning, seen, pruned = self.pruning, self._cache.first_launches.seen_beside(launch), []
        if is_pruned := pruning.is_needed and len(self.configs) > 1:
            has_model = pruning.has_model and len(launch.allowed) > 1
            pruned = [each.config for each in (*launch.allowed, *(launch.modelled if has_model else ()))]
        others = [each for each in plans.get(bucket, (None, ()))[1] if each.pruned != pruned]
        reset_with = plan[0].all_kwargs() if would_be_timed(launch) else None
        outcomes = [Outcome(pruned, fields_of(plan[0]), plan, reset_with), *others][:_MOST_OUTCOMES]
        is_simple = not is_pruned and seen is None and not self._is_subclass
        settled: SettledBucket = plan if is_simple else None, outcomes, seen
        resolver.remember(plans, bucket, settled)

    def _with_entry(self, keys: KeyFunctions) -> KeyFunctions:
        """A library's own kind of cache does not say when it changes."""

        def key(*args: Any, **kwargs: Any) -> Hashable:
            return keys.of_launch(*args, **kwargs), self._entry(args, kwargs)

        return KeyFunctions(key, lambda key: None, keys.ranged_values)

    def _options_of(self, config: Any, passed: dict[str, Any]) -> dict[str, Any]:
        """Leaves out Triton's default `num_ctas=1` where nothing reads it, as passing it slows a small launch."""
        options, function = config.all_kwargs(), self.declaration.function
        is_named = "num_ctas" in function.arg_names or "num_ctas" in passed
        is_watched = config.pre_hook is not None or self.inner is not function or function.pre_run_hooks
        if options.get("num_ctas") == 1 and not is_named and not is_watched:
            del options["num_ctas"]
        return options  # type: ignore[no-any-return]
