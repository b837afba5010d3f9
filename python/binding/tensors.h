/* From Python's tensors to wm_tensor, through DLPack's C exchange table. Nothing here is built against a framework.
 * Functions that return false have set a Python exception. */
#pragma once
#include <Python.h>
#include <stdbool.h>

#include "warpmill.h"

/* None gives a tensor that is left out. */
bool read_tensor(PyObject *object, const char *name, wm_tensor *tensor);

/* A (data, scale) pair; or a bare tensor, whose scale is left out. `source` gets the data's object, borrowed. */
bool read_operand(PyObject *object, const char *name, const char *scale_name, wm_tensor *data, wm_tensor *scale,
                  PyObject **source);

/* The framework's current stream on the tensor's device. `object` is what `tensor` was read from. */
bool current_stream(PyObject *object, const wm_tensor *tensor, void **stream);
