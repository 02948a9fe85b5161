/* Makes go_code.go an extension module too. */
#include <Python.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "go_code"};

PyMODINIT_FUNC PyInit_go_code(void) { return PyModuleDef_Init(&definition); }
