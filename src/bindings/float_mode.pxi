# Another library may leave a thread with flush-to-zero or directed rounding enabled. That would change the exact
# distances and NumPy's means, and invalidate the error bounds. Helper threads need no guard: they inherit the default
# mode from a guarded call, and run no other library's code.
from cpython.object cimport PyObject

cimport cython

from runtime.system cimport fegetenv, fenv_t, fesetenv, is_float_mode_default, set_default_float_mode


cdef extern from "Python.h":
    ctypedef object (*vectorcallfunc)(object function, PyObject** arguments, size_t nargsf, PyObject* keywords)
    ctypedef struct CallableType "PyTypeObject":
        Py_ssize_t tp_vectorcall_offset
        unsigned long tp_flags
    unsigned long Py_TPFLAGS_HAVE_VECTORCALL, Py_TPFLAGS_METHOD_DESCRIPTOR
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t nargsf, PyObject* keywords)
    object PyMethod_New(object function, object instance)
    object PyVectorcall_Call(object function, object arguments, object options)


@cython.final
cdef class FloatModeGuard:
    """A wrapper that calls a function or method in the default floating-point mode.

    Every single-row call goes through it, so it forwards its arguments by the vectorcall protocol (PEP 590), without
    creating a tuple, dict or bound method.
    """

    cdef vectorcallfunc vectorcall
    cdef object function
    cdef dict __dict__
    cdef object __weakref__

    def __cinit__(self, function):
        self.function = function
        self.vectorcall = <vectorcallfunc>call_guarded

    def __call__(self, /, *arguments, **options):
        return PyVectorcall_Call(self, arguments, options)

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __reduce__(self):
        """Pickle by qualified name, like a function."""
        return self.__qualname__

    def __repr__(self):
        return repr(self.function)


cdef object call_guarded(FloatModeGuard guard, PyObject** arguments, size_t nargsf, PyObject* keywords):
    cdef fenv_t saved_mode
    if is_float_mode_default():
        return PyObject_Vectorcall(guard.function, arguments, nargsf, keywords)
    fegetenv(&saved_mode)
    set_default_float_mode()
    try:
        return PyObject_Vectorcall(guard.function, arguments, nargsf, keywords)
    finally:
        fesetenv(&saved_mode)


cdef int enable_vectorcall() except -1:
    """Set the type's vectorcall slots, for which Cython has no syntax. `guard` only gives the field's offset."""
    cdef FloatModeGuard guard = FloatModeGuard(None)
    cdef CallableType* guard_type = <CallableType*><PyObject*>FloatModeGuard
    guard_type.tp_vectorcall_offset = <char*>&guard.vectorcall - <char*><PyObject*>guard
    guard_type.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR
    return 0


enable_vectorcall()


def in_default_float_mode(function):
    """Wrap `function` to run in the default floating-point mode, and to restore the caller's mode afterwards."""
    return FloatModeGuard(function)
