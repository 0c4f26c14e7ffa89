"""Python objects in compiled code: a `Rotary`, and the constants that a call passes on."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils, pythonapi
from numba.core.registry import cpu_target


class KeptObjects(pythonapi.PythonAPI):  # type: ignore[misc]
    """Numba's C API, except that each constant is unpickled once, and then kept for good.

    It also stands in for the function's environment, which a cached function may be without.
    """

    def constant(self, value: object) -> Any:
        """A borrowed reference, or null with an error set. It needs no GIL."""
        return self._kept(self.serialize_object(value))

    def unserialize(self, pickled: Any) -> Any:
        kept = self._kept(pickled)
        self.incref(kept)
        return kept

    def add_const(self, value: object) -> object:
        return value

    read_const = constant

    def _kept(self, pickled: Any) -> Any:
        slot = cgutils.add_global_variable(
            self.module, self.pyobj, self.module.get_unique_name("kept")
        )
        slot.linkage, slot.initializer = "internal", ir.Constant(self.pyobj, None)
        with cgutils.if_unlikely(
            self.builder, cgutils.is_null(self.builder, self.builder.load(slot))
        ):
            gil = self.gil_ensure()
            self.builder.store(super().unserialize(pickled), slot)
            self.gil_release(gil)
        return self.builder.load(slot)


class RotaryType(types.Type):  # type: ignore[misc]
    """Compiled code only hands a Rotary on, so all of them have this one type."""

    def __init__(self) -> None:
        super().__init__("Rotary")


def type_of(rotary_class: type) -> RotaryType:
    cpu_target.target_context.refresh()  # A compile may be under way.
    return RotaryType()


class _RotaryModel(extending.models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, rotary_type: RotaryType) -> None:
        members = [("meminfo", types.MemInfoPointer(types.voidptr)), ("object", types.pyobject)]
        super().__init__(manager, rotary_type, members)


def _unbox(rotary_type: RotaryType, rotary: Any, c: Any) -> Any:
    """The meminfo holds a reference for as long as compiled code does."""
    native = cgutils.create_struct_proxy(rotary_type)(c.context, c.builder)
    native.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(rotary, rotary)
    native.object = rotary
    return extending.NativeValue(native._getvalue())


def _box(rotary_type: RotaryType, value: Any, c: Any) -> Any:
    rotary = cgutils.create_struct_proxy(rotary_type)(c.context, c.builder, value).object
    c.pyapi.incref(rotary)
    c.context.nrt.decref(c.builder, rotary_type, value)
    return rotary


def _freeze(context: Any, builder: Any, rotary_type: RotaryType, rotary: object) -> Any:
    """A global is copied into the code, as Numba copies a global array."""
    native = cgutils.create_struct_proxy(rotary_type)(context, builder)
    native.object = KeptObjects(context, builder).constant(rotary)
    return native._getvalue()


extending.register_model(RotaryType)(_RotaryModel)
extending.unbox(RotaryType)(_unbox)
extending.box(RotaryType)(_box)
imputils.lower_constant(RotaryType)(_freeze)
