"""Runs PTX on the CPU, with one NumPy element for each thread of a grid.

It knows the instructions that normkit's kernels compile to, and raises on any other. It faults
on an access that is misaligned or outside every allocation, on shared memory that is read before
it is written or that two threads race on, and on a shuffle or barrier that some thread misses.
"""

import operator
import re
from collections import Counter
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.wide import Wide

WARP = 32
TYPES = {"pred": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
WIDER = {"s16": "s32", "u16": "u32", "s32": "s64", "u32": "u64"}
ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "max": np.fmax,
    "min": np.fmin,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


class Fault(Exception):
    pass


class Memory:
    """Global memory, with a gap after each allocation. What is new holds NaN."""

    BASE = 1 << 52  # beyond any host address

    def __init__(self, size=1 << 26):
        self.bytes, self.owned, self.end = np.empty(size, np.uint8), np.zeros(size, bool), 0
        self.sizes = {}

    def allocate(self, size):
        start = -(-(self.end + 64) // 256) * 256
        self.end = start + size
        self.bytes[start : self.end], self.owned[start : self.end] = 0xFF, True
        self.sizes[start] = size
        return self.BASE + start

    def free(self, address):
        start = address - self.BASE
        self.owned[start : start + self.sizes.pop(start)] = False
        if not self.sizes:
            self.end = 0

    def offsets(self, addresses, size):
        offsets = addresses - self.BASE
        inside = (offsets >= 0) & (offsets + size <= self.end)
        if not (
            inside.all() and self.owned[offsets].all() and self.owned[offsets + size - 1].all()
        ):
            raise Fault("an access is out of bounds")
        return offsets


class Instruction(NamedTuple):
    guard: str | None
    negated: bool
    name: list[str]
    operands: list[str]


class Kernel:
    def __init__(self, ptx):
        head, body = re.sub(r"//.*", "", ptx).split(".entry")[1].split("{", 1)
        self.parameters, self.parameter_bytes = {}, 0
        for kind, name in re.findall(r"\.param \.(\w+) (\w+)", head):
            size = TYPES[kind].itemsize
            self.parameters[name] = -(-self.parameter_bytes // size) * size
            self.parameter_bytes = self.parameters[name] + size
        self.most_threads = int(re.search(r"\.maxntid (\d+)", head)[1])
        self.code, self.labels = [], {}
        for statement in re.findall(r"\$\w+:|[@.a-z][^;]*;", body):
            if statement.endswith(":"):
                self.labels[statement[:-1]] = len(self.code)
            elif not statement.startswith("."):
                pattern = r"(?:@(!?)(\S+)\s+)?([^\s;]+)\s*(.*);"
                negated, guard, name, rest = re.match(pattern, statement, re.DOTALL).groups()
                operands = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
                self.code.append(Instruction(guard, bool(negated), name.split("."), operands))

    def launch(self, memory, blocks, threads, shared_bytes, parameters):
        """Run a range of blocks. Counts the instructions executed, and the "global bytes" moved."""
        if threads > self.most_threads or threads % WARP or len(parameters) != self.parameter_bytes:
            raise Fault("the launch does not match the kernel")
        grid = _Grid(self, memory, blocks, threads, shared_bytes, parameters)
        with np.errstate(all="ignore"):
            grid.run()
        return grid.executed


class _Accesses:
    """The reads, or the writes, of each shared word that no barrier of its block has ordered.

    They come from a range of threads. Once those have met at a named barrier, only threads outside
    its span can race with them.
    """

    def __init__(self, words):
        self.low, self.high = np.full(words, 1 << 16), np.full(words, -1)
        self.span = np.ones(words, int)

    def add(self, at, threads):
        self.span[at] = 1
        np.minimum.at(self.low, at, threads)
        np.maximum.at(self.high, at, threads)

    def rival(self, at, threads):
        low, high, span = self.low[at], self.high[at], self.span[at]
        return (
            (high >= 0) & ((low // span != threads // span) | (high // span != threads // span))
        ).any()

    def forget(self, at):
        self.low[at], self.high[at], self.span[at] = 1 << 16, -1, 1

    def meet(self, blocks, number, span):
        within = (self.low[blocks] // span == number) & (self.high[blocks] // span == number)
        self.span[blocks] = np.where(within, span, self.span[blocks])


class _Shared:
    """Every block's shared memory."""

    def __init__(self, blocks, size):
        self.size, words = size, (blocks, -(-size // 8) * 2)
        self.bytes = np.zeros(words, np.uint32).view(np.uint8).ravel()
        self.written = np.zeros(words, bool)
        self.reads, self.writes = _Accesses(words), _Accesses(words)

    def offsets(self, addresses, size, blocks, threads, writes):
        if addresses.min() < 0 or addresses.max() + size > self.size:
            raise Fault("a shared access is out of bounds")
        for word in range(size // 4):
            at = blocks, addresses // 4 + word
            races = self.writes.rival(at, threads)
            if writes:
                races |= self.reads.rival(at, threads)
                self.reads.forget(at), self.writes.forget(at), self.writes.add(at, threads)
                races |= self.writes.rival(at, threads)
                self.written[at] = True
            else:
                self.reads.add(at, threads)
            if races:
                raise Fault("threads race on shared memory")
            if not self.written[at].all():
                raise Fault("shared memory is read before it is written")
        return blocks * (4 * self.written.shape[1]) + addresses


def _names(operand):
    return re.findall(r"[^{},\s]+", operand)


def _convert(value, name):
    target = TYPES[name[-2]]
    if "rzi" in name:
        return np.trunc(value).astype(target)
    result = value.astype(target)
    if "rz" in name:
        result = np.where(abs(result) > abs(value), np.nextafter(result, target.type(0)), result)
    return result


def _approximate(exact, value):
    """No better than the hardware promises: denormals flush, and float64 gets 20 bits."""
    tiny = np.finfo(value.dtype).tiny
    result = exact(np.where(abs(value) < tiny, value * 0, value))
    result = np.where(abs(result) < tiny, result * 0, result)
    dropped = 32 if value.itemsize == 8 else 0
    return (result.view(f"u{value.itemsize}") >> dropped << dropped).view(value.dtype)


class _Grid:
    def __init__(self, kernel, memory, blocks, threads, shared_bytes, parameters):
        self.kernel, self.memory, self.parameters = kernel, memory, parameters
        self.threads, self.lanes = threads, np.arange(len(blocks) * threads)
        self.block, self.thread = np.divmod(self.lanes, threads)
        self.shared = _Shared(len(blocks), shared_bytes)
        self.registers = {
            "%tid.x": self.thread.astype("u4"),
            "%ctaid.x": np.array(blocks, "u4")[self.block],
        }
        self.executed = Counter()

    def run(self):
        """Take the earliest instruction that can run, and follow it to the next branch or wait."""
        code = self.kernel.code
        places = np.zeros(len(self.lanes), int)
        while (waiting := np.unique(places[places < len(code)])).size:
            for place in waiting:
                group = places == place
                if size := self._gathers(code[place], group):
                    group = np.repeat(group.reshape(-1, size).all(1), size)
                if group.any():
                    break
            else:
                raise Fault("threads wait for others that never come")
            self._follow(places, group, place)

    def _gathers(self, instruction, group):
        if instruction.name[0] == "barrier":
            return int(self.get(instruction.operands[1], "u32").max(where=group, initial=0))
        return {"bar": self.threads, "shfl": WARP, "vote": WARP, "redux": WARP}.get(
            instruction.name[0]
        )

    def _follow(self, places, group, place):
        code, count = self.kernel.code, int(group.sum())
        whole = count == len(group)
        while True:
            guard, negated, name, operands = code[place]
            self.active = group if guard is None else group & (self.registers[guard] != negated)
            self.everyone = whole and guard is None
            place += 1
            if name[0] in ("bra", "ret"):
                places[group] = place
                places[self.active] = self.kernel.labels[operands[0]] if operands else len(code)
                return
            self.executed[".".join(name)] += count if guard is None else int(self.active.sum())
            if name[0] in ELEMENTWISE:
                self.put(operands[0], ELEMENTWISE[name[0]](*self.each(operands[1:], name[-1])))
            else:
                getattr(self, f"_{name[0]}")(name, *operands)
            if place == len(code) or (not whole and self._gathers(code[place], group)):
                places[group] = place
                return

    def get(self, operand, kind):
        dtype = TYPES[kind]
        if operand in self.registers:
            value = self.registers[operand]
        elif operand.startswith("%"):  # the compiler leaves what does not matter undefined
            value = np.full(len(self.lanes), kind != "pred" and 0x7FBAD, np.uint64)
        else:
            floating = operand[:2] in ("0f", "0d")
            number = (
                0 if operand == "shared_memory" else int(operand[2 * floating :], 16 * floating)
            )
            value = np.full(len(self.lanes), number % 2**64, np.uint64)
        if kind == "pred":
            return value.astype(bool, copy=False)
        return value.astype(f"u{dtype.itemsize}", copy=False).view(dtype)

    def each(self, operands, kind):
        return [self.get(operand, kind) for operand in operands]

    def put(self, register, value):
        if value.dtype != bool:
            bits = {"%rs": 2, "%rd": 8, "%fd": 8}.get(register[:3], 4)
            value = value if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")
            value = value.astype(f"u{bits}", copy=False)
        if not self.everyone and register in self.registers:
            value = np.where(self.active, value, self.registers[register])
        self.registers[register] = value

    def _mov(self, name, target, source):
        half = f"b{4 * TYPES[name[-1]].itemsize}"
        if target.startswith("{"):
            halves = self.get(source, name[-1]).view(TYPES[half]).reshape(-1, 2)
            for register, value in zip(_names(target), halves.T, strict=True):
                self.put(register, value.copy())
        elif source.startswith("{"):
            self.put(
                target, np.stack(self.each(_names(source), half), 1).view(TYPES[name[-1]])[:, 0]
            )
        else:
            self.put(target, self.get(source, name[-1]))

    def _product(self, name, a, b):
        a, b = self.each((a, b), name[-1])
        if "hi" in name:
            return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)
        return a.astype(TYPES[WIDER[name[-1]]]) * b if "wide" in name else a * b

    def _mul(self, name, target, a, b):
        self.put(target, self._product(name, a, b))

    def _mad(self, name, target, a, b, c):
        addend = self.get(c, WIDER[name[-1]] if "wide" in name else name[-1])
        self.put(target, self._product(name, a, b) + addend)

    def _fma(self, name, target, *operands):
        a, b, c = self.each(operands, name[-1])
        wider = Wide(a) if name[-1] == "f64" else a.astype(np.float64)
        self.put(target, (wider * b + c).astype(a.dtype))

    def _shl(self, name, target, value, by, shift=np.left_shift):
        value = self.get(value, name[-1])
        self.put(target, shift(value, self.get(by, "u32").astype(value.dtype)))

    def _shr(self, name, *operands):
        self._shl(name, *operands, shift=np.right_shift)

    def _bfe(self, name, target, value, start, length):
        value = self.get(value, name[-1])
        spare = 8 * value.itemsize - int(length)
        self.put(target, value << (spare - int(start)) >> spare)

    def _bfi(self, name, target, field, value, start, length):
        field, value = self.each((field, value), name[-1])
        bits = value.dtype.type(((1 << int(length)) - 1) << int(start))
        self.put(target, value & ~bits | field << int(start) & bits)

    def _selp(self, name, target, a, b, condition):
        self.put(target, np.where(self.get(condition, "pred"), *self.each((a, b), name[-1])))

    def _setp(self, name, target, a, b):
        _, test, kind = name
        a, b = self.each((a, b), kind)
        unordered = np.isnan(a) | np.isnan(b)
        if test in ("nan", "num"):
            return self.put(target, unordered == (test == "nan"))
        self.put(target, np.where(unordered, test.endswith("u"), getattr(operator, test[:2])(a, b)))

    def _cvt(self, name, target, *sources):
        values = self.each(sources, name[-1])
        if name[-2].endswith("x2"):
            halves = [value.astype(TYPES[name[-2][:-2]]).view("u2") for value in reversed(values)]
            return self.put(target, np.stack(halves, 1).view("u4")[:, 0])
        self.put(target, _convert(values[0], name))

    def _div(self, name, target, a, b):
        assert name[-1] in ("f32", "f64"), "kernels divide integers by multiplying"
        self.put(target, np.divide(*self.each((a, b), name[-1])))

    def _rcp(self, name, target, value):
        value = self.get(value, name[-1])
        self.put(target, _approximate(np.reciprocal, value) if "approx" in name else 1 / value)

    def _rsqrt(self, name, target, value):
        self.put(target, _approximate(lambda x: 1 / np.sqrt(x), self.get(value, name[-1])))

    def _shfl(self, name, target, value, offset, clamp, members):
        assert name[2] == "bfly"
        self.put(target.split("|")[0], self.get(value, "b32")[self.lanes ^ self.get(offset, "s32")])

    def _vote(self, name, target, value, members):
        assert name[2] == "any"
        self.put(target, np.repeat(self.get(value, "pred").reshape(-1, WARP).any(1), WARP))

    def _redux(self, name, target, value, members):
        assert name[2] == "add"
        totals = self.get(value, "u32").reshape(-1, WARP).sum(1, dtype=np.uint32)
        self.put(target, np.repeat(totals, WARP))

    def _red(self, name, address, value):
        assert name[2] == "add"
        if self.active.any():
            memory, index = self._locate(name, address, 1)
            np.add.at(memory, index, self.get(value, name[-1])[self.active])

    def _prefetch(self, name, address):
        self._locate(["ld", name[1], "u8"], address, 1, moves=False)

    def _bar(self, name, number):
        for accesses in (self.shared.reads, self.shared.writes):
            accesses.forget(np.unique(self.block[self.active]))

    def _barrier(self, name, number, count):
        """Each run of `count` threads must have a number of its own."""
        number, count = (values[self.active] for values in self.each((number, count), "u32"))
        if (
            (count % WARP).any()
            or (number != self.thread[self.active] // count + 1).any()
            or number.max() > 15
        ):
            raise Fault("threads meet at the wrong barrier")
        for each in np.unique(number):
            blocks = np.unique(self.block[self.active][number == each])
            for accesses in (self.shared.reads, self.shared.writes):
                accesses.meet(blocks, each - 1, count[0])

    def _locate(self, name, address, count, moves=True):
        """The memory as an array of the instruction's type, and each active thread's index."""
        dtype = TYPES[name[-1]]
        base, _, offset = address[1:-1].partition("+")
        kind = "s32" if name[1] == "shared" else "s64"
        addresses = self.get(base, kind)[self.active].astype(np.int64) + int(offset or 0)
        size = count * dtype.itemsize
        if (addresses % size).any():
            raise Fault("an access is misaligned")
        if name[1] == "shared":
            who = self.block[self.active], self.thread[self.active]
            offsets = self.shared.offsets(addresses, size, *who, writes=name[0] == "st")
            return self.shared.bytes.view(dtype), offsets // dtype.itemsize
        assert name[1] == "global"
        self.executed["global bytes"] += size * len(addresses) * moves
        return self.memory.bytes.view(dtype), self.memory.offsets(addresses, size) // dtype.itemsize

    def _ld(self, name, targets, address):
        dtype = TYPES[name[-1]]
        if name[1] == "param":
            parameter, _, offset = address[1:-1].partition("+")
            start = self.kernel.parameters[parameter] + int(offset or 0)
            value = np.frombuffer(self.parameters, dtype, 1, start)
            self.put(targets, value.repeat(len(self.lanes)))
        elif self.active.any():
            memory, index = self._locate(name, address, len(_names(targets)))
            for lane, register in enumerate(_names(targets)):
                value = np.zeros(len(self.lanes), dtype)
                value[self.active] = memory[index + lane]
                self.put(register, value)

    def _st(self, name, address, sources):
        if self.active.any():
            memory, index = self._locate(name, address, len(_names(sources)))
            for lane, value in enumerate(self.each(_names(sources), name[-1])):
                memory[index + lane] = value[self.active]
