"""`autotune`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tiletune.client.autotuning.kernel import AutotuneOptions


def autotune(
    configs: Sequence[Any] | Mapping[str, Sequence[Any]],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    name: str | None = None,
    ranged: Sequence[str] = (),
    axes: Mapping[str, Callable[[dict[str, Any]], Any]] | None = None,
    default: Any = None,
    reference: Callable[[dict[str, Any]], Any] | None = None,
    compare: Mapping[str, Callable[..., Any] | None] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
) -> Callable[[Any], Any]:
    """Stands in for `triton.autotune`: a launch takes the stored winner, and never measures.

    As with Triton, `reset_to_zero` and `pre_hook` apply to the first launch of each key.
    The arguments from `post_hook` to `cache_results` steer Triton's own timing, so they have no effect here.
    `ranged` names the keys whose nearby values may share a winner, and `axes` adds such sizes that are no arguments.
    A config is checked against `reference`, else against the `default` config's result, within `atol` and `rtol`.
    `compare` says what must agree of an output whose layout depends on the config, such as the sum of partial sums.
    Its functions take the tensor, and the `triton.Config` too if they have a parameter named `config`.
    """
    own_options = AutotuneOptions(
        name, ranged, {} if axes is None else axes, default, reference, {} if compare is None else compare, atol, rtol
    )

    def decorate(function: Any) -> Any:
        from tiletune.client.autotuning.autotuner import ServingAutotuner

        return ServingAutotuner(
            function,
            configs,
            key,
            own_options,
            pre_hook,
            prune_configs_by=prune_configs_by,
            reset_to_zero=reset_to_zero,
            restore_value=restore_value,
        )

    return decorate
