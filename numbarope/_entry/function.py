"""The builtin itself: find a note that serves the call, allocate its results, start its kernel."""

from typing import Any

from numbarope._entry import cpython, records
from numbarope._entry.cpython import decref, tuple_item, word_at, write
from numbarope._entry.describe import address_of, describe_all, int_of, is_writable
from numbarope._entry.records import WORD, Blank, Context, Expected, Fresh, Note, Start, Table
from numbarope._entry.steps import replay
from numbarope_cpu.arguments import size_of
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.scalars import reader_of

_RAISED, _DECLINED, _DONE = range(3)
_INT32, _FLOAT32 = map(ord, "if")
# The keys of `cuLaunchKernel`'s `extra` list.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0

_EXPECTED_SIZE, _FRESH_SIZE, _BLANK_SIZE = map(size_of, (Expected, Fresh, Blank))
_read_context, _read_note, _read_expected = map(reader_of, (Context, Note, Expected))
_read_fresh, _read_blank = map(reader_of, (Fresh, Blank))
_new_registers = cpython.stack_of(records.MAX_REGISTERS * WORD)
_new_handles = cpython.stack_of(records.MAX_ARGUMENTS * WORD)
_new_parameters = cpython.stack_of(records.MAX_PARAMETER_BYTES)
_new_words = cpython.stack_of(6 * WORD)


def repeat(state: int, given: int, given_count: int) -> int:
    """`_entry.repeat` as a `METH_FASTCALL` function. Its `self` is the notes and the context."""
    context = _read_context(int_of(tuple_item(state, 1))[0])
    options, arguments, stand_in = word_at(given), word_at(given + WORD), word_at(given + 2 * WORD)
    count, registers, handles = cpython.tuple_size(arguments), _new_registers(), _new_handles()
    # The notes own all that they point to, and are ours while another thread may replace them.
    notes, outcome, results = cpython.item_of(tuple_item(state, 0), options), _DECLINED, 0
    if not notes or not 0 < count <= records.MAX_ARGUMENTS:
        cpython.clear_error()
    elif describe_all(context, arguments, count, registers, handles):
        for index in range(cpython.tuple_size(notes)):
            note = _read_note(cpython.bytes_data(tuple_item(tuple_item(notes, index), 0)))
            if note.stand_in == stand_in and _accepts(context, note, arguments, count, handles):
                results = cpython.new_tuple(count - note.first_result)
                outcome = _carry_out(context, note, arguments, registers, results)
                if outcome == _DONE:
                    break
                decref(results)
                if outcome == _RAISED:
                    break
    decref(notes)
    if outcome == _DECLINED:
        cpython.incref(context.types.none)
        return context.types.none  # type: ignore[no-any-return]
    return results if outcome == _DONE else 0


@njit
def _accepts(context: Context, note: Note, arguments: int, count: int, handles: int) -> bool:
    """Whether the arguments are of the note's kinds, its floats in range, its outputs writable."""
    if count * _EXPECTED_SIZE != note.expected.end - note.expected.start:
        return False
    for position in range(count):
        expected = _read_expected(note.expected.start + position * _EXPECTED_SIZE)
        handle = word_at(handles + position * WORD)
        if word_at(handle) != expected.tag:
            return False
        value = cpython.real_at(handle + WORD)
        if expected.tag == records.FLOAT and not expected.lowest <= value <= expected.highest:
            return False
        if expected.written and not is_writable(context, tuple_item(arguments, position)):
            return False
    return True


@njit
def _carry_out(context: Context, note: Note, arguments: int, registers: int, results: int) -> int:
    constants = note.constants
    cpython.copy(registers + note.inputs_size, constants.start, constants.end - constants.start)
    if not results:
        return _RAISED
    if not replay(note.early, registers):
        return _DECLINED
    upload = 0
    if note.uploads:
        upload = cpython.item_of(note.uploads, tuple_item(arguments, note.frequencies))
        if not upload:
            cpython.clear_error()
            return _DECLINED
        write(registers + note.frequencies_register, int_of(upload)[0])
    outcome = _RAISED
    if _fill_results(context, note, arguments, registers, results):
        outcome = _launch(note, registers) if replay(note.late, registers) else _DECLINED
    decref(upload)
    if outcome == _DONE and not _mark_written(context, note.written_tensors, arguments):
        return _RAISED
    return outcome


@njit
def _fill_results(
    context: Context, note: Note, arguments: int, registers: int, results: int
) -> bool:
    for position in range(note.first_result, cpython.tuple_size(arguments)):
        _put_borrowed(results, position - note.first_result, tuple_item(arguments, position))
    for at in range(note.fresh.start, note.fresh.end, _FRESH_SIZE):
        fresh = _read_fresh(at)
        result = _allocate(fresh, registers)
        if not result:
            return False
        cpython.set_tuple_item(results, fresh.position - note.first_result, result)
        address = address_of(context, result)
        if not address:
            return False
        write(registers + fresh.address_register, address)
    return True


@njit
def _allocate(fresh: Fresh, registers: int) -> Any:
    rank, elements = (fresh.shape.end - fresh.shape.start) // WORD, 1
    strides = cpython.new_tuple(rank) if fresh.takes_strides else 0
    for axis in range(rank - 1, -1, -1):
        if strides:
            cpython.set_tuple_item(strides, axis, cpython.new_int(elements))
        elements *= word_at(registers + word_at(fresh.shape.start + axis * WORD))
    shape, given = _tuple_of(fresh.shape, registers), _new_words()
    write(given, shape)
    write(given + WORD, strides if strides else fresh.dtype)
    write(given + 2 * WORD, fresh.dtype)
    make = fresh.make if elements < fresh.large_from else fresh.make_large
    result = 0
    if shape and (strides or not fresh.takes_strides):
        result = cpython.vectorcall(make, given, 1 + fresh.takes_strides + (fresh.dtype != 0), 0)
    decref(shape)
    decref(strides)
    return result


@njit
def _launch(note: Note, registers: int) -> int:
    start, parameters, stream = note.start, _new_parameters(), 0
    if not _pack(start, registers, parameters):
        return _DECLINED
    if note.current_stream:
        handle = _call(note.current_stream, 1, note.device, 0, 0)
        if not handle:
            return _RAISED
        stream, overflowed = int_of(handle)
        decref(handle)
        if overflowed:
            return _DECLINED
    if start.kernel and word_at(registers + start.applies_register):
        thread = cpython.release_gil()
        cpython.call_c(start.kernel, parameters)
        cpython.restore_gil(thread)
        return _DONE
    if start.launch_kernel and _is_current(start):
        return _launch_kernel(start, registers, parameters, stream)  # type: ignore[no-any-return]
    packed = cpython.new_bytes(parameters, start.image.end - start.image.start)
    counts = _tuple_of(start.counts, registers)
    return _call_and_release(start.start, 3, packed, counts, cpython.new_int(stream))  # type: ignore[no-any-return]


@njit
def _pack(start: Start, registers: int, parameters: int) -> bool:
    cpython.copy(parameters, start.image.start, start.image.end - start.image.start)
    for at in range(start.blanks.start, start.blanks.end, _BLANK_SIZE):
        offset, code, register = _read_blank(at)
        value = word_at(registers + register)
        if code == _FLOAT32:
            cpython.write_float32(parameters + offset, cpython.real_at(registers + register))
        elif code != _INT32:
            write(parameters + offset, value)
        elif value == value << 32 >> 32:
            cpython.write_int32(parameters + offset, value)
        else:
            return False
    return True


@njit
def _is_current(start: Start) -> Any:
    found = _new_words()
    return not cpython.call_c(start.get_context, found) and word_at(found) == start.context


@njit
def _launch_kernel(start: Start, registers: int, parameters: int, stream: int) -> int:
    extra, sizes = _new_words(), _new_words()
    for at in range(0, 6 * WORD, WORD):
        write(sizes + at, word_at(registers + word_at(start.counts.start + at)))
    write(extra, _BUFFER_POINTER)
    write(extra + WORD, parameters)
    write(extra + 2 * WORD, _BUFFER_SIZE)
    write(extra + 3 * WORD, extra + 5 * WORD)
    write(extra + 4 * WORD, _END)
    write(extra + 5 * WORD, start.image.end - start.image.start)
    x, y, z = word_at(sizes), word_at(sizes + WORD), word_at(sizes + 2 * WORD)
    u, v, w = word_at(sizes + 3 * WORD), word_at(sizes + 4 * WORD), word_at(sizes + 5 * WORD)
    thread = cpython.release_gil()
    status = cpython.call_c(
        start.launch_kernel, start.function, x, y, z, u, v, w, 0, stream, 0, extra
    )
    cpython.restore_gil(thread)
    return _call_and_release(start.refuse, 1, cpython.new_int(status), 0, 0) if status else _DONE


@njit
def _mark_written(context: Context, positions: Table, arguments: int) -> Any:
    count = (positions.end - positions.start) // WORD
    if not count:
        return True
    tensors = cpython.new_tuple(count)
    for index in range(count if tensors else 0):
        _put_borrowed(
            tensors, index, tuple_item(arguments, word_at(positions.start + index * WORD))
        )
    return _call_and_release(context.torch.increment_versions, 1, tensors, 0, 0) == _DONE


@njit
def _put_borrowed(items: int, index: int, item: int) -> None:
    cpython.incref(item)
    cpython.set_tuple_item(items, index, item)


@njit
def _tuple_of(table: Table, registers: int) -> Any:
    count = (table.end - table.start) // WORD
    items = cpython.new_tuple(count)
    for index in range(count if items else 0):
        number = cpython.new_int(word_at(registers + word_at(table.start + index * WORD)))
        if not number:
            decref(items)
            return 0
        cpython.set_tuple_item(items, index, number)
    return items


@njit
def _call(function: int, count: int, first: int, second: int, third: int) -> Any:
    """With the first `count` of these. If making one of them raised, so does this."""
    if not first or (count == 3 and not (second and third)):
        return 0
    given = _new_words()
    write(given, first)
    write(given + WORD, second)
    write(given + 2 * WORD, third)
    return cpython.vectorcall(function, given, count, 0)


@njit
def _call_and_release(function: int, count: int, first: int, second: int, third: int) -> int:
    answer = _call(function, count, first, second, third)
    decref(first)
    decref(second)
    decref(third)
    decref(answer)
    return _DONE if answer else _RAISED
