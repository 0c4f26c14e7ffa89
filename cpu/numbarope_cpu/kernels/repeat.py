"""The builtin behind `shortcuts`: recognise a noted call, allocate its results, run its kernel."""

from numbarope._plan import Apart
from numbarope_cpu.arguments import WORD, Call, Team, size_of
from numbarope_cpu.kernels.calls import read_index
from numbarope_cpu.notes import Entries, Form, Note
from numbarope_cpu.primitives import cpython
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.scalars import call_kernel, read_int64, reader_of, stack_of, write

_MAX_SLOTS = 32
_NOTE_SIZE, _FORM_SIZE, _CALL_SIZE = size_of(Note), size_of(Form), size_of(Call)
_APART_SIZE, _ENTRIES_SIZE = size_of(Apart), size_of(Entries)
_read_note, _read_form = reader_of(Note), reader_of(Form)
_read_apart, _read_entries = reader_of(Apart), reader_of(Entries)
_new_call, _new_word = stack_of(_CALL_SIZE + _MAX_SLOTS * WORD), stack_of(WORD)


def repeat(state: int, arguments: int, count: int) -> int:
    """A `METH_FASTCALL` function: see `shortcuts.Repeat`. It returns 0 if an allocation raised."""
    packed = cpython.tuple_item(state, 0)
    notes, overflowed = cpython.bytes_data(packed), _new_word()
    write(overflowed, 0)
    arrays = read_int64(arguments)
    offset = cpython.as_int64(read_int64(arguments + WORD), overflowed)
    call, made = _new_call(), False
    addresses = call + _CALL_SIZE
    for address in range(notes, notes + cpython.bytes_size(packed), _NOTE_SIZE):
        note = _read_note(address)
        in_range = (note.lowest <= offset) & (offset <= note.highest) & (not read_int64(overflowed))
        if in_range and _recognises(note, arrays, addresses) and _is_safe(note, addresses, offset):
            if not _carry_out(note, arrays, call, offset, arguments):
                return 0
            made = True
            break
    answer: int = cpython.new_bool(made)
    return answer


@njit
def _slot_of(note: Note, arrays: int, slot: int) -> tuple[Form, int]:
    return _read_form(note.forms.start + slot * _FORM_SIZE), cpython.list_item(arrays, slot)


@njit
def _recognises(note: Note, arrays: int, addresses: int) -> bool:
    """If it does, it has written the given arrays' addresses."""
    for slot in range(note.slots):
        form, item = _slot_of(note, arrays, slot)
        if not form.kind:
            if item != cpython.none():
                return False
        elif cpython.type_of(item) != form.kind or not _has_form(item, form):
            return False
        write(addresses + slot * WORD, cpython.read_array(item).data if form.kind else 0)
    return True


@njit
def _has_form(item: int, form: Form) -> bool:
    array = cpython.read_array(item)
    if array.dtype != form.dtype or array.padded_rank & 0xFFFFFFFF != form.rank:
        return False
    differences: int = (array.data & (form.itemsize - 1)) | (form.flags & ~array.padded_flags)
    shape, strides = form.geometry, form.geometry + form.rank * WORD
    for at in range(0, form.rank * WORD, WORD):
        differences |= read_int64(array.shape + at) ^ read_int64(shape + at)
        differences |= read_int64(array.strides + at) ^ read_int64(strides + at)
    return differences == 0


@njit
def _is_safe(note: Note, addresses: int, offset: int) -> bool:
    for at in range(note.aparts.start, note.aparts.end, _APART_SIZE):
        slot, other_slot, below, above, harmless = _read_apart(at)
        gap = read_int64(addresses + other_slot * WORD) - read_int64(addresses + slot * WORD)
        if (below < gap) & (gap < above) & (gap != harmless):
            return False
    for at in range(note.entries.start, note.entries.end, _ENTRIES_SIZE):
        if not _are_within(_read_entries(at), addresses, offset):
            return False
    return True


@njit
def _are_within(entries: Entries, addresses: int, offset: int) -> bool:
    shift = offset * entries.adds_offset
    for axis in range(entries.axes):
        for batch in range(entries.batch):
            for token in range(entries.tokens):
                entry = read_index(addresses, entries.array, axis, batch, token)
                if (entry < entries.lowest - shift) | (entry > entries.highest - shift):
                    return False
    return True


@njit
def _carry_out(note: Note, arrays: int, call: int, offset: int, arguments: int) -> bool:
    addresses = call + _CALL_SIZE
    for slot in range(note.slots):
        form, _ = _slot_of(note, arrays, slot)
        if form.make:
            result = cpython.call_object(form.make)
            if not result:
                return False
            cpython.set_list_item(arrays, slot, result)
            write(addresses + slot * WORD, cpython.read_array(result).data)
    eps = cpython.as_float(read_int64(arguments + 2 * WORD))
    weight_offset = cpython.as_float(read_int64(arguments + 3 * WORD))
    turns = cpython.as_int64(read_int64(arguments + 4 * WORD), _new_word())
    write(addresses + note.slots * WORD, turns)
    write(call, Call(note.job, note.units, 0, Team(0, 0, 0, 0), 0, offset, eps, weight_offset))
    thread = cpython.release_gil()
    call_kernel(note.kernel, call)
    cpython.restore_gil(thread)
    return True
