// Takes the place of libtorch_python.so, which TorchTPU is linked to and takes nothing from. It has the
// symbols that XLA's profiler wants of CPython. The profiler asks whether Python runs, and uses no others.
extern "C" {

int Py_IsInitialized() {
  return 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
char PyCFunction_Type, PyCMethod_New, PyErr_Clear, PyErr_Print, PyErr_SetString, PyEval_SetProfile,
    PyEval_SetProfileAllThreads, PyExc_TypeError, PyFrame_GetCode, PyGILState_Ensure, PyGILState_Release,
    PyImport_ImportModule, PyObject_CallMethod, PyType_IsSubtype, PyUnicode_AsUTF8, _Py_Dealloc,
    _Py_NoneStruct;
// NOLINTEND(bugprone-reserved-identifier)
}
