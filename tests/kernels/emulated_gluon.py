"""Stands in for `tiletune.compat.gluon` in Triton's interpreter, which cannot run Gluon.

Groups of warps are threads, of which one runs at a time. What the GPU does asynchronously happens as late as it may
for products and stores, and as early as it may for loads, so a stage that is released too soon gives a wrong result.
A wait that nothing can end raises. Layouts are ignored: only a GPU shows a mistake in those.
"""

import threading
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_THREADS_IN_A_GROUP = 128
_own = threading.local()


def jit(function=None, **options):
    """The interpreter cannot mix constants with numbers as freely as the compiler, so the module's become numbers."""
    if function is None:
        return jit
    names = function.__globals__
    names.update({name: value.value for name, value in names.items() if isinstance(value, tl.constexpr)})
    return triton.jit(function)


def overlaps_products_from_registers():
    return True


def constexpr_function(function):
    return lambda *_: None


def _layout(*_):
    return None


def _whole(value):
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else getattr(value, "value", value))


def _to_torch(tensor):
    return torch.from_numpy(np.array(tensor.to(tl.float32).handle.data))


def _from_torch(values):
    return tl.tensor(TensorHandle(values.numpy(), tl.float32), tl.block_type(tl.float32, list(values.shape)))


class TensorDescriptor:
    def __init__(self, base, shape, strides, block_shape, layout):
        assert base.dtype == torch.float16, "the interpreter rounds bf16 wrongly"
        self._whole, self.block_shape, self.dtype = base.as_strided(shape, strides), block_shape, tl.float16
        self.block_type = SimpleNamespace(nbytes=2 * int(np.prod(block_shape)))

    def box(self, corner):
        """The part that lies inside the tensor."""
        batch, head, top, left = map(_whole, corner)
        assert min(batch, head, top, left) >= 0
        return self._whole[batch, head, top : top + self.block_shape[2], left : left + self.block_shape[3]]


class _Shared:
    def __init__(self, values, dtype):
        self.values, self.dtype, self.shape = values, dtype, list(values.shape)

    def index(self, number):
        assert _whole(number) >= 0
        return _Shared(self.values[_whole(number)], self.dtype)

    def permute(self, order):
        return _Shared(self.values.permute(*map(_whole, order)), self.dtype)

    def slice(self, start, length, dim):
        return _Shared(self.values.narrow(*map(_whole, (dim, start, length))), self.dtype)

    def reshape(self, shape):
        return _Shared(self.values.view(*map(_whole, shape)), self.dtype)

    def load(self, layout):
        return _from_torch(self.values.clone())

    def store(self, tile):
        self.values.copy_(_to_torch(tile))


class _Joined(_Shared):
    def __init__(self, tiles, dim):
        self._tiles, self._dim, self.dtype = tiles, dim, tl.float16

    @property
    def values(self):
        return torch.cat(list(self._tiles), self._dim)

    def permute(self, order):
        return _Joined(self._tiles.mT, 1 - self._dim)


class _Barrier:
    phases = missing_bytes = 0
    tiles = ()
    """Those that it frees."""

    def arrive(self, count=1):
        self.missing -= count
        assert self.missing >= 0
        self.end_phase()

    def end_phase(self):
        if self.missing == self.missing_bytes == 0:
            self.phases, self.missing = self.phases + 1, self.arrivals
            for tile in self.tiles:
                tile.fill_(torch.nan)
            self.tiles = ()
            _own.turns.wait_until(lambda: True)


class _Turns:
    """Hands the turn to the last group, which loads, if it can go on, and else to the next one that can."""

    def __init__(self, groups):
        self._conditions, self._signals = dict.fromkeys(range(groups), lambda: True), [*map(_closed, range(groups))]
        self.errors = []

    def run(self, number, function, arguments):
        vars(_own).update(turns=self, number=number, products=[], stores=[])
        try:
            self._await_turn()
            function(*arguments)
            assert not _own.stores, "a group ended while a store was reading its buffer"
            del self._conditions[number]
            self.pass_on(number)
        except BaseException as error:
            self.errors.append(error)
            for signal in self._signals:
                signal.release()

    def wait_until(self, condition):
        self._conditions[_own.number] = condition
        self.pass_on(_own.number)
        self._await_turn()

    def pass_on(self, last):
        ready = [number for number, condition in self._conditions.items() if condition()]
        assert ready or not self._conditions, "the groups wait for each other for ever"
        if ready:
            loader = len(self._signals) - 1
            in_turn = min(ready, key=lambda number: (last - 1 - number) % len(self._signals))
            self._signals[loader if loader in ready else in_turn].release()

    def _await_turn(self):
        self._signals[_own.number].acquire()
        if self.errors:
            raise SystemExit


def _closed(_):
    return threading.Semaphore(0)


def _warp_specialize(groups, warps, registers):
    turns = _Turns(len(groups))
    threads = [threading.Thread(target=turns.run, args=(number, *group)) for number, group in enumerate(groups)]
    turns.pass_on(1)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if turns.errors:
        raise turns.errors[0]


def _allocate(dtype, shape, layout):
    if dtype == tl.int64:
        barriers = [_Barrier() for _ in range(_whole(shape[0]))]
        return SimpleNamespace(index=lambda number: barriers[_whole(number)], shape=[len(barriers), 1])
    return _Shared(torch.full([*map(_whole, shape)], torch.nan), dtype)


def _init(barrier, count):
    barrier.arrivals = barrier.missing = _whole(count)


def _expect(barrier, size):
    barrier.missing_bytes += size
    barrier.arrive()


def _wait(barrier, parity):
    _own.turns.wait_until(lambda: barrier.phases % 2 != _whole(parity))
    _own.awaited = barrier


def tma_load(source, corner, barrier, tile):
    box = source.box(corner)
    _own.awaited.tiles += (tile.values,)
    tile.values.zero_()[0, 0, : box.shape[0], : box.shape[1]] = box
    barrier.missing_bytes -= 2 * tile.values.numel()
    barrier.end_phase()


def tma_store(target, corner, tile):
    box = target.box(corner)
    _own.stores.append(lambda: box.copy_(tile.values[0, 0, : box.shape[0], : box.shape[1]]))


def copy_async(tile, pointers, mask, cache):
    tile.store(tl.load(pointers, mask, None if mask is None else 0))


def reinterpret(memory, shape):
    return memory.reshape(shape)


def joined(tiles, count, side_by_side):
    groups = tiles.values.unflatten(0, (-1, _whole(count)))
    return SimpleNamespace(index=lambda number: _Joined(groups[_whole(number)], _whole(side_by_side)))


def _finish_all_but(pending, count):
    while len(pending) > _whole(count):
        pending.pop(0)()


def _multiply(left, right, sums, use_acc=True, is_async=False):
    running = sums if isinstance(sums, SimpleNamespace) else SimpleNamespace(sums=sums)

    def finish():
        one, two = (each.values if isinstance(each, _Shared) else _to_torch(each) for each in (left, right))
        running.sums = _from_torch(one @ two + (_to_torch(running.sums) if use_acc else 0))

    _own.products.append(finish)
    return running if is_async else _await_products(0, [running])


def _await_products(pending, deps):
    _finish_all_but(_own.products, pending)
    done = tuple(getattr(each, "sums", each) for each in deps)
    for each in done:
        each.type.layout = None
    return done if len(done) > 1 else done[0]


def _full(shape, value, dtype, layout):
    tensor = tl.full([*map(_whole, shape)], value, dtype)
    tensor.type.layout = None
    return tensor


class _Language(SimpleNamespace):
    def __getattr__(self, name):
        return _layout if name.endswith("Layout") else getattr(tl, name)


gl = _Language(
    allocate_shared_memory=_allocate,
    arange=lambda start, end, layout: tl.arange(_whole(start), _whole(end)),
    convert_layout=lambda tensor, layout: tensor,
    full=_full,
    inline_asm_elementwise=lambda program, constraints, arguments, dtype, **_: arguments[0].to(dtype),
    warp_specialize=_warp_specialize,
    zeros=lambda shape, dtype, layout: _full(shape, 0, dtype, layout),
)
hopper = SimpleNamespace(
    async_copy=SimpleNamespace(mbarrier_arrive=lambda barrier, increment_count: barrier.arrive(_THREADS_IN_A_GROUP)),
    fence_async_shared=lambda: None,
    mbarrier=SimpleNamespace(
        MBarrierLayout=_layout,
        arrive=_Barrier.arrive,
        expect=_expect,
        init=_init,
        wait=_wait,
    ),
    tma=SimpleNamespace(store_wait=lambda pending: _finish_all_but(_own.stores, pending)),
    warpgroup_mma=_multiply,
    warpgroup_mma_init=lambda sums: SimpleNamespace(sums=sums),
    warpgroup_mma_wait=_await_products,
)
