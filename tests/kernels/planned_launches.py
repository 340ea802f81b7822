"""Checks, for a GPU that is not here, that a plan makes the same calls to the driver as the code that it stands for."""

import itertools

import torch
import triton
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.kernels.direct_launches import fill
from tiletune.compat import launch_plans
from tiletune.compat.compiler import aim_at
from tiletune.compat.direct_launch import launcher_for
from tiletune.compat.dry_runs import Target
from tiletune.kernels.moe import registered
from tiletune.kernels.moe.tuning import MOE

CPU, CALLS = torch.device("cpu"), []


def pretend_to_load(binary):
    binary._run, binary.function = lambda *call: CALLS.append(call), binary.hash


def leaves(value):
    if isinstance(value, TensorDescriptor):
        return leaves((value.base, value.shape, value.strides, value.block_shape))
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, tuple) else [value]


def launched(call):
    CALLS.clear()
    call()
    return leaves(tuple(CALLS))


def check_layer(tokens, in_place=False, **axes):
    shape = MOE.spec.shape({"tokens": tokens, "hidden": 128, "width": 128, "experts": 4, "topk": 2, **axes})
    config, calls = MOE.default(shape), []
    for _ in range(3):
        (request,) = MOE.make_inputs(shape, CPU)
        calls.append((config, request, request.x if in_place else torch.empty_like(request.x)))
        planned = launched(lambda: registered.run_experts(*calls[-1][1:], config))
    usual = launched(lambda: MOE.launch(*calls[-1]))
    given, starts = {each.untyped_storage().data_ptr() for each in (calls[-1][2], *request.tensors())}, {}
    for found, expected in zip(planned, usual, strict=True):
        if not isinstance(expected, torch.Tensor):
            assert found == expected
            continue
        storage = expected.untyped_storage()
        start = found - (expected.data_ptr() - storage.data_ptr())
        assert isinstance(found, int) and found % 16 == expected.data_ptr() % 16
        if storage.data_ptr() in given:
            assert start == storage.data_ptr()
        else:
            assert starts.setdefault(storage.data_ptr(), (start, start + storage.nbytes()))[0] == start
    spans = sorted(starts.values())
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


def is_planned(prepare, *tensors, plans=None, options=()):
    """At its third call."""
    plans = plans or launch_plans.LaunchPlans()

    def call():
        launcher_for(CPU)(fill, 1, ((prepare(tensors[0]),), 3), (1,), 4)

    for _ in range(3):
        plans.run(call, options, tensors)
    return isinstance(CALLS[-1][9][0], int)


def check_what_gets_no_plan():
    matrix = torch.empty(8, 8)
    assert is_planned(lambda each: each[1], matrix, None)
    assert not is_planned(lambda each: each.contiguous(), matrix.T)
    assert not is_planned(lambda each: each.new_empty(8).zero_(), matrix)
    assert not is_planned(lambda each: each[1], matrix, matrix[1])

    def watched_for_a_moment(tensor):
        triton.knobs.runtime.launch_enter_hook.add(print)
        launcher_for(CPU)(fill, 1, ((tensor,), 3), (1,), 4)
        triton.knobs.runtime.launch_enter_hook.remove(print)
        return tensor

    assert not is_planned(watched_for_a_moment, matrix)

    plans, made = launch_plans.LaunchPlans(), []
    others = [matrix[1:], matrix.T, matrix.half(), torch.empty(65)[1:].view(8, 8)]
    for tensor, options in [(matrix, 0), (matrix, 1), *((each, 0) for each in others), (matrix.clone(), 0)]:
        is_planned(lambda each: made.append(0) or each, tensor, plans=plans, options=options)
    assert len(made) == 2 * 6
    for size in range(launch_plans.MOST_PLANS + 1):
        plans.run(list, size, [matrix])
    assert len(plans._seen) < launch_plans.MOST_PLANS and not plans._plans

    plans = launch_plans.LaunchPlans()
    assert is_planned(lambda each: each, matrix, plans=plans)
    triton.knobs.runtime.launch_enter_hook.add(print)
    assert not is_planned(lambda each: each, matrix, plans=plans)


def main():
    aim_at(Target("cuda", 90, 32))
    CompiledKernel._init_handles, registered.check_launchable = pretend_to_load, lambda *_: None
    check_layer(1, dtype="bfloat16", weights="mxfp4")
    check_layer(8, in_place=True, dtype="bfloat16", weights="fp8_block")
    check_layer(8, dtype="float16", activation="gpt_oss", local_share=0.5)
    check_what_gets_no_plan()
    print("checked")


if __name__ == "__main__":
    main()
