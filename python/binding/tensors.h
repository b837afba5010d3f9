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

/* A new tensor of that many bytes, on the same device as `like`. `data` gets its address. */
PyObject *new_workspace(PyObject *like, int64_t bytes, void **data);

/* A list of `count` tensors, in an array that the caller frees with PyMem_Free. None gives NULL. */
bool read_tensors(PyObject *object, const char *name, Py_ssize_t count, const wm_tensor **tensors);
