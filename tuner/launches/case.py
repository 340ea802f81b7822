"""A recorded launch in the measuring process. What it must write is learned by launching its default config."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tiletune.client.declaration import Tolerance
from tiletune.core.errors import BadInput
from tiletune.core.values import Config
from tiletune.tuner.case import Case
from tiletune.tuner.checking import find_difference
from tiletune.tuner.inputs import address, copy_inputs, restore
from tiletune.tuner.launches.buffers import Buffers, bits, buffers, tolerance_for
from tiletune.tuner.launches.recording import Recording
from tiletune.tuner.nests import tensors

# Harmless if it turns out to be read, which a NaN is not: a kernel may make an index of it, or loop on it.
_MARKER = 0.75
_NAN_BITS = -1


class RecordedCase(Case):
    def __init__(self, recording: Recording, default: Config | None, method: str) -> None:
        self._recording, self._default, self.names = recording, default, list(recording.arguments)
        self.configs = [variant.config for variant in recording.variants.values()]
        self._expected: dict[str, tuple[torch.Tensor, Tolerance]] = {}
        inputs = copy_inputs(list(recording.arguments.values()))
        for name in recording.zeroed:
            for tensor in tensors(self._named(inputs).get(name)):
                bits(tensor).zero_()
        if method != "interpreter":
            _lend_scratch_memory()
        super().__init__(recording.launch, inputs, method, "cold")

    def prepare_checks(self) -> Sequence[int]:
        self._expect(self._written_by_default(self.scratch))
        overwritten = [name for name, each in self._buffers(self.inputs).items() if self._poison(name, each)]
        declared = [*self._recording.zeroed, *self._recording.restored]
        writable = {*self._expected, *self._buffers_of(declared)}
        self.run_reference()
        if not self._expected:
            raise BadInput(
                "the launch changes none of its tensors, so there is nothing to check; if it writes integers, give it "
                "an output that does not hold the result already"
            )
        self.may_change = self._positions({*writable, *self._expected})
        return self._positions({*writable, *self._expected} - set(overwritten))

    def run_reference(self) -> None:
        if (reference := self._recording.reference) is None:
            # Not on `scratch`, which may hold the result that is being judged.
            self._expect(self._written_by_default(copy_inputs(self.inputs)), also=list(self._expected))
            return
        arguments = self._named(copy_inputs(self.inputs))
        with torch.no_grad():
            named = self._deliver(reference(dict(arguments)), arguments)
        before, after = self._buffers(self.inputs), buffers(arguments)
        changed = [name for name in after if not torch.equal(bits(after[name]), bits(before[name]))]
        compared = [*changed, *(self._expected if named is None else self._buffers_of(named))]
        self._expect({name: after[name] for name in compared})

    def difference(self, result: Any) -> str | None:
        found = self._buffers(self.scratch)
        for name, (expected, tolerance) in self._expected.items():
            if difference := find_difference(found[name], expected, tolerance, name):
                judge = "the reference" if self._recording.reference else "the default config"
                limits = f", within atol={tolerance.atol:.3g} and rtol={tolerance.rtol:.3g}" if any(tolerance) else ""
                return f"{difference} as from {judge}{limits}"
        return None

    def trespass(self, position: int) -> str:
        return f"it wrote to {self.names[position]}, which is no output; list it in `restore_value` if it is scratch"

    def _written_by_default(self, copy: Sequence[Any]) -> Buffers:
        before, after = self._buffers(self.inputs), self._run_default(copy)
        return {name: each.clone() for name, each in after.items() if not torch.equal(bits(each), bits(before[name]))}

    def _run_default(self, copy: Sequence[Any], marked: str | None = None) -> Buffers:
        assert self._default is not None
        restore(copy, self.inputs, range(len(self.inputs)))
        found = self._buffers(copy)
        if marked is not None:
            bits(found[marked]).fill_(_marker_bits(found[marked]))
        self.launch(self._default, *copy)
        return found

    def _poison(self, name: str, start: torch.Tensor) -> bool:
        """Puts NaN where the launch writes without reading, as that memory may hold the right answer by chance."""
        if not start.is_floating_point():
            return False
        result = self._run_default(self.scratch, marked=name)[name]
        if not (written := bits(result) != _marker_bits(result)).any():
            return False
        expected = self._expected[name][0] if name in self._expected else start.clone()
        # Elsewhere the marker is left, which is no difference that the launch made.
        bits(result).copy_(torch.where(written, bits(result), bits(expected)))
        known, original = self._expected, start.clone()
        bits(start).masked_fill_(written, _NAN_BITS)
        self._expect({**{each: value for each, (value, _) in known.items()}, name: expected})
        if not self.difference(None):
            self._run_default(self.scratch)  # A sum may hide the marker, but not a NaN.
            if not self.difference(None):
                return True
        bits(start).copy_(bits(original))
        self._expected = known
        return False

    def _expect(self, values: Buffers, also: Sequence[str] = ()) -> None:
        before, recording = self._buffers(self.inputs), self._recording
        self._expected = {
            name: (value, tolerance_for(value, before[name], before.values(), recording.atol, recording.rtol))
            for name, value in ({name: before[name].clone() for name in also if name not in values} | values).items()
        }

    def _deliver(self, result: Any, arguments: Mapping[str, Any]) -> list[str] | None:
        """Copies what the reference returned into `arguments`, and names those. None if it wrote to them itself."""
        if isinstance(result, torch.Tensor):
            if address(result) in map(address, tensors(arguments)):
                return None
            if len(outputs := self._positions(set(self._expected))) != 1:
                raise BadInput(f"the kernel writes to {len(outputs)} arguments, so its reference must return a dict")
            result = {self.names[outputs[0]]: result}
        if result is None:
            return None
        if not isinstance(result, Mapping):
            raise BadInput(f"a reference must return a dict of tensors, a tensor or None, not {result!r:.60}")
        for name, value in result.items():
            if len(targets := tensors(arguments.get(name))) != 1 or not isinstance(value, torch.Tensor):
                raise BadInput(f"the reference's {name!r} must be a tensor, and the name of a tensor argument")
            if value.numel() != targets[0].numel():
                shapes = f"{tuple(value.shape)}, but the argument {tuple(targets[0].shape)}"
                raise BadInput(f"the reference's {name!r} has the shape {shapes}")
        # Cloned first, as one value may be a view of another's target.
        for name, value in {name: value.clone() for name, value in result.items()}.items():
            (target,) = tensors(arguments[name])
            target.copy_(value.reshape(target.shape))
        return list(result)

    def _named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def _buffers(self, values: Sequence[Any]) -> Buffers:
        return buffers(self._named(values))

    def _buffers_of(self, arguments: Sequence[str]) -> list[str]:
        wanted = {address(each) for name in arguments for each in tensors(self._named(self.inputs).get(name))}
        return [name for name, each in self._buffers(self.inputs).items() if address(each) in wanted]

    def _positions(self, names: set[str]) -> list[int]:
        wanted = {address(each) for name, each in self._buffers(self.inputs).items() if name in names}
        return [i for i, value in enumerate(self.inputs) if any(address(each) in wanted for each in tensors(value))]


def _marker_bits(like: torch.Tensor) -> int:
    return int(bits(torch.tensor([_MARKER]).to(like.dtype)))


def _lend_scratch_memory() -> None:
    """For kernels that make TMA descriptors themselves. The program's own allocator did not come along."""
    import triton

    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
