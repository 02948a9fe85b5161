#include "tasks.h"

void tasks_notice_module(PyObject *Py_UNUSED(module), const char *Py_UNUSED(name)) {}
void tasks_visit(void) {}
void tasks_init(void) {}
