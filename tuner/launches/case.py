"""A recorded launch in the measuring process. What it must write is learned by launching its default config."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from tiletune.core.errors import BadInput
from tiletune.core.values import Config
from tiletune.tuner.case import Case
from tiletune.tuner.inputs import address, copy_inputs, restore
from tiletune.tuner.launches.buffers import Buffers, bits, buffers
from tiletune.tuner.launches.expectation import Expectation
from tiletune.tuner.launches.recording import Recording
from tiletune.tuner.launches.references import apply_compare, deliver
from tiletune.tuner.launches.stores import is_never_read
from tiletune.tuner.nests import tensors

# Harmless if it turns out to be read, which a NaN is not: a kernel may make an index of it, or loop on it.
_MARKER = 0.75
_INTEGER_MARKER, _NAN_BITS = -107, -1


class RecordedCase(Case):
    def __init__(self, recording: Recording, default: Config | None, method: str) -> None:
        self._recording, self._default, self.names = recording, default, list(recording.arguments)
        self.configs = [variant.config for variant in recording.variants.values()]
        self._expected: dict[str, Expectation] = {}
        self._derived: dict[str, Expectation] = {}
        """By argument, of what its function in `compare` makes of it."""
        self.is_telling = False
        """Whether a wrong config would show."""
        inputs = copy_inputs(list(recording.arguments.values()))
        for name in recording.zeroed:
            for tensor in tensors(self._named(inputs).get(name)):
                bits(tensor).zero_()
        if method != "interpreter":
            _lend_scratch_memory()
        super().__init__(recording.launch, inputs, method, "cold")

    def prepare_checks(self) -> Sequence[int]:
        recording, starts = self._recording, self._buffers(self.inputs)
        self._expect(self._written_by_default(self.scratch))
        # Another config may add to a declared one, although the default overwrites it.
        declared = self._buffers_of(recording.zeroed, recording.restored, recording.compare)
        overwritten = {name for name in starts if name not in declared and self._poison(name, starts[name])}
        self._outputs = set(self._expected)
        self.run_reference()
        writable = {*self._outputs, *declared, *self._expected}
        # Without a float to compute from, zeros may be all that the kernel ever writes.
        may_clear = not any(each.is_floating_point() for name, each in starts.items() if name not in overwritten)
        shows = any(each.is_telling or may_clear for each in (*self._expected.values(), *self._derived.values()))
        data = [each for name, each in starts.items() if name not in writable and each.numel() > 1]
        self.is_telling = shows and (not data or any(bits(each).any() for each in data))
        self.may_change = self._positions(writable)
        return self._positions(writable - overwritten)

    def run_reference(self) -> None:
        # Not on `scratch`, which may hold the result that is being judged.
        copy, reference = copy_inputs(self.inputs), self._recording.reference
        arguments, named = self._named(copy), None
        if reference is None:
            self._run_default(copy)
        else:
            unchecked = self._buffers_of(name for name, each in self._recording.compare.items() if each is None)
            outputs = [self.names[position] for position in self._positions(self._outputs.difference(unchecked))]
            with torch.no_grad():
                result = reference(dict(arguments))
                named = deliver(result, arguments, outputs, has_written=bool(self._changed(copy)))
        after, derived = buffers(arguments), self._buffers_of(self._recording.compare)
        compared = {*self._changed(copy), *(self._outputs if named is None else self._buffers_of(named))}
        self._expect({name: after[name] for name in after if name in compared and name not in derived})
        starts = self._derive(self._named(self.inputs))
        self._derived = {
            name: self._expectation(value, starts[name], name in self._recording.zeroed)
            for name, value in self._derive(arguments).items()
            if named is None or name in named
        }

    def difference(self, result: Any) -> str | None:
        derived = self._derive(self._named(self.scratch)) if self._derived else {}
        for expectations, found in ((self._expected, self._buffers(self.scratch)), (self._derived, derived)):
            for name, expected in expectations.items():
                if difference := expected.difference(found[name]):
                    judge = "reference" if self._recording.reference else "default config"
                    return f"{name} {difference} as from the {judge}"
        return None

    def trespass(self, position: int) -> str:
        return f"it wrote to {self.names[position]}, which is no output; list it in `restore_value` if it is scratch"

    def _written_by_default(self, copy: Sequence[Any]) -> Buffers:
        self._run_default(copy)
        return {name: each.clone() for name, each in self._changed(copy).items()}

    def _changed(self, copy: Sequence[Any]) -> Buffers:
        before, after = self._buffers(self.inputs), self._buffers(copy)
        return {name: each for name, each in after.items() if not torch.equal(bits(each), bits(before[name]))}

    def _run_default(self, copy: Sequence[Any], marked: str | None = None) -> Buffers:
        assert self._default is not None
        restore(copy, self.inputs, range(len(self.inputs)))
        found = self._buffers(copy)
        if marked is not None:
            bits(found[marked]).fill_(_marker_bits(found[marked]))
        self.launch(self._default, *copy)
        return found

    def _poison(self, name: str, start: torch.Tensor) -> bool:
        """Spoils what the launch writes without reading, as that memory may hold the right answer by chance."""
        is_float, users = start.is_floating_point(), [self.names[each] for each in self._positions({name})]
        # An integer that is read may be an index or a lock, so no marker is harmless there.
        if not is_float and not all(is_never_read(self._recording.function, each) for each in users):
            return False
        result = self._run_default(self.scratch, marked=name)[name]
        if not (written := bits(result) != _marker_bits(result)).any():
            return False
        expected = self._expected[name].value if name in self._expected else start.clone()
        # Elsewhere the marker is left, which is no difference that the launch made.
        bits(result).copy_(torch.where(written, bits(result), bits(expected)))
        known, original = self._expected, start.clone()
        bits(start).copy_(torch.where(written, _NAN_BITS if is_float else bits(expected) ^ 1, bits(start)))
        self._expect({each: known[each].value for each in known} | {name: expected})
        if not self.difference(None):
            self._run_default(self.scratch)  # A sum may hide the marker, but not a NaN.
            if not self.difference(None):
                return True
        bits(start).copy_(bits(original))
        self._expected = known
        return False

    def _expect(self, values: Buffers) -> None:
        before, sums = self._buffers(self.inputs), self._buffers_of(self._recording.zeroed)
        self._expected = {name: self._expectation(value, before[name], name in sums) for name, value in values.items()}

    def _expectation(self, value: torch.Tensor, before: torch.Tensor, is_sum: bool) -> Expectation:
        dtypes = [each.dtype for each in tensors(self.inputs)]
        return Expectation(value, before, dtypes, self._recording.atol, self._recording.rtol, is_sum)

    def _derive(self, arguments: Mapping[str, Any]) -> Buffers:
        derived: Buffers = {}
        for name, function in self._recording.compare.items():
            for tensor in tensors(arguments.get(name)):
                if sum(address(each) == address(tensor) for each in tensors(arguments)) > 1:
                    raise BadInput(f"`compare` cannot take {name}, as another argument shares its memory")
                if function is not None:
                    derived[name] = apply_compare(name, function, tensor)
        return derived

    def _named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def _buffers(self, values: Sequence[Any]) -> Buffers:
        return buffers(self._named(values))

    def _buffers_of(self, *groups: Iterable[str]) -> list[str]:
        arguments = (name for group in groups for name in group)
        wanted = {address(each) for name in arguments for each in tensors(self._named(self.inputs).get(name))}
        return [name for name, each in self._buffers(self.inputs).items() if address(each) in wanted]

    def _positions(self, names: set[str]) -> list[int]:
        wanted = {address(each) for name, each in self._buffers(self.inputs).items() if name in names}
        return [i for i, value in enumerate(self.inputs) if any(address(each) in wanted for each in tensors(value))]


def _marker_bits(like: torch.Tensor) -> int:
    return int(bits(torch.tensor([_MARKER]).to(like.dtype))) if like.is_floating_point() else _INTEGER_MARKER


def _lend_scratch_memory() -> None:
    """For kernels that make TMA descriptors themselves. The program's own allocator did not come along."""
    import triton

    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
