"""Stands in for a `Library` that Python cannot load: one for another CPU, or a sanitised one.

Each call copies its arrays to host.c, into allocations of exactly the size that they should have.
"""

import struct
import subprocess
from contextlib import ExitStack, contextmanager

ALLOCATE, FREE, WRITE, READ, MULTIPLY, READ_ROW, FORWARD, LOGITS = range(8)


class Hosted:
    """Takes the place of `Library.c`. A `twin` with as many lanes says what size things are."""

    def __init__(self, command, twin):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._twin, self._ffi, self._lanes = twin.c, twin.ffi, twin.lanes

    def __getattr__(self, name):
        return getattr(self._twin, name)

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0

    def multiply(self, products, count, x, rows, scratch, threads):
        inputs = products[0].matrix.inputs
        with self._call():
            copies = [
                self._copy(
                    p,
                    matrix=self._structs([self._matrix(p.matrix[0])]),
                    y=self._array(p.y, 4 * rows * p.stride, returns=True),
                )
                for p in products[0:count]
            ]
            x, scratch = self._array(x, 4 * rows * inputs), self.multiply_scratch(rows, inputs)
            self._ask(MULTIPLY, self._structs(copies), count, x, rows, self._new(scratch), threads)

    def read_row(self, matrix, output, row):
        with self._call():
            row = self._array(row, 4 * matrix.inputs, returns=True)
            self._ask(READ_ROW, self._structs([self._matrix(matrix[0])]), output, row)

    def forward(self, model, step, out, scratch):
        with self._call():
            out = self._array(out, 4 * len(out), returns=True)
            scratch = self._new(self.forward_scratch(model, step))
            self._ask(FORWARD, self._model(model[0]), self._step(step[0], model), out, scratch)

    def logits(self, model, hidden, rows, out, scratch, threads):
        with self._call():
            hidden = self._array(hidden, 4 * len(hidden))
            out = self._array(out, 4 * len(out), returns=True)
            scratch = self._new(self.logits_scratch(model, rows))
            self._ask(LOGITS, self._model(model[0]), hidden, rows, out, scratch, threads)

    def _matrix(self, m):
        traits, outputs = self.traits_of(m.format), m.outputs + -m.outputs % (4 * self._lanes)
        outputs *= max(1, m.count)
        panels = self._array(m.panels, outputs * m.inputs // traits.inputs * traits.bytes)
        return self._copy(m, panels=panels, bias=self._array(m.bias, 4 * outputs))

    def _weights(self, part):
        """Copy a struct with all the vectors and matrices in it."""
        ctype = self._ffi.typeof(part)
        if ctype.cname == "Matrix":
            return self._matrix(part)
        if ctype.cname == "Vector":
            return self._copy(part, values=self._array(part.values, 4 * part.size))
        inner = [name for name, field in ctype.fields if field.type.kind == "struct"]
        return self._copy(part, **{name: self._weights(getattr(part, name)) for name in inner})

    def _model(self, m):
        layers = self._structs([self._weights(layer) for layer in m.layers[0 : m.num_layers]])
        return self._structs([self._copy(self._weights(m), layers=layers)])

    def _step(self, s, m):
        plans, slots = list(s.plans[0 : m.num_layers]), list(s.slots[0 : m.num_layers])
        groups = []
        for number, group in enumerate(s.groups):
            own = [(p, at) for p, at in zip(plans, slots, strict=True) if p and at.group == number]
            jobs = [job for plan, _ in own for job in plan.jobs[0 : plan.num_jobs]]
            blocks = max((job.table + -(-job.end // s.block_size) for job in jobs), default=0)
            layers = max((slot.index + 1 for _, slot in own), default=0)
            arrays = {
                "kv": self._array(group.kv, 2 * layers * group.layer_size, returns=True),
                "blocks": self._array(group.blocks, 4 * blocks),
                "rows": self._array(group.rows, 4 * s.num_tokens),
            }
            groups.append(self._copy(group, **arrays))
        segments = list(s.segments[0 : s.num_segments]) if s.segments else []
        pages = max((max(each.source, each.target) + 1 for each in segments), default=0)
        addresses = self._ffi.new("void *[]", [self._plan(p[0]) if p else p for p in plans])
        counts = {"tokens": s.num_tokens, "positions": s.num_tokens, "kept": s.num_kept}
        counts |= {"segments": 4 * s.num_segments, "slots": 2 * len(slots)}
        copy = self._copy(
            s,
            groups=groups,
            pieces=self._pieces(s.pieces, m),
            kept_pieces=self._pieces(s.kept_pieces, m),
            states=self._array(s.states, 4 * pages * s.page_size, returns=True),
            plans=self._array(addresses, 8 * len(plans)),
            **{name: self._array(getattr(s, name), 4 * count) for name, count in counts.items()},
        )
        return self._structs([copy])

    def _pieces(self, pieces, m):
        if not pieces.count:
            return self._copy(pieces, items=self._ffi.NULL)
        items, count = list(pieces.items[0 : pieces.count]), 1 + self._last_number(m[0])
        copies = {self._ffi.NULL: self._ffi.NULL}
        for updates in {piece.updates for piece in items if piece.updates}:
            copies[updates] = self._structs([self._weights(each) for each in updates[0:count]])
        items = [self._copy(piece, updates=copies[piece.updates]) for piece in items]
        return self._copy(pieces, items=self._structs(items))

    def _last_number(self, part):
        """Return the highest number of a matrix in a struct."""
        ctype = self._ffi.typeof(part)
        if ctype.cname == "Matrix":
            return part.number
        inner = [getattr(part, name) for name, field in ctype.fields if field.type.kind == "struct"]
        inner += list(part.layers[0 : part.num_layers]) if ctype.cname == "Model" else []
        return max(map(self._last_number, inner), default=0)

    def _plan(self, p):
        sizes = {
            "jobs": p.num_jobs * self._ffi.sizeof("Job"),
            "queries": p.num_queries * self._ffi.sizeof("Query"),
            "parts": 4 * p.bounds[p.num_outputs],
            "bounds": 4 * (p.num_outputs + 1),
        }
        arrays = {name: self._array(getattr(p, name), size) for name, size in sizes.items()}
        return self._structs([self._copy(p, **arrays)])

    def _copy(self, original, **changes):
        copy = self._ffi.new(f"{self._ffi.typeof(original).cname} *", original)[0]
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy

    def _structs(self, structs):
        joined = self._ffi.new(f"{self._ffi.typeof(structs[0]).cname}[]", structs)
        return self._array(joined, self._ffi.sizeof(joined))

    def _array(self, local, size, returns=False):
        if not local:
            return self._ffi.NULL
        key = int(self._ffi.cast("intptr_t", local)), size
        if returns and key in self._outputs:  # Two products may finish in one array.
            return self._outputs[key]
        remote, memory = self._new(size), self._ffi.buffer(local, size)
        self._ask(WRITE, remote, size, send=memory)
        if returns:
            self._outputs[key] = remote
            self._after.callback(self._ask, READ, remote, size, receive=memory)
        return remote

    def _new(self, size):
        remote = self._ffi.cast("void *", self._ask(ALLOCATE, size))
        self._after.callback(self._ask, FREE, remote)
        return remote

    @contextmanager
    def _call(self):
        self._outputs = {}
        with ExitStack() as self._after:
            yield

    def _ask(self, *request, send=b"", receive=None):
        numbers = [int(self._ffi.cast("intptr_t", each)) for each in request]
        self._process.stdin.write(struct.pack("7q", *numbers, *[0] * (7 - len(numbers))))
        self._process.stdin.write(send)
        self._process.stdin.flush()
        if receive is not None:
            self._process.stdout.readinto(receive)
        answer = self._process.stdout.read(8)
        assert answer, "the kernels crashed"
        return struct.unpack("q", answer)[0]
