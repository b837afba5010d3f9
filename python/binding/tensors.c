#include "tensors.h"

#include <dlpack.h>

/* The exchange table of the object's type, or NULL. The GIL guards the one-entry cache. */
static const DLPackExchangeAPI *exchange_table(PyObject *object) {
    static struct {
        PyObject *type;
        const DLPackExchangeAPI *table;
    } last;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type == last.type)
        return last.table;
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const DLPackExchangeAPI *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    PyErr_Clear();
    Py_XDECREF(capsule);
    while (table && table->header.version.major != DLPACK_MAJOR_VERSION)
        table = (const DLPackExchangeAPI *)table->header.prev_api;
    if (table && (!table->dltensor_from_py_object_no_sync || !table->current_work_stream))
        table = NULL;
    PyObject *previous = last.type;
    last.type = Py_NewRef(type);
    last.table = table;
    Py_XDECREF(previous);
    return table;
}

/* Calls into warpmill/_attributes.py, which serves tensors that have no exchange table. */
static PyObject *call_fallback(const char *function, PyObject *object, const char *name) {
    PyObject *module = PyImport_ImportModule("warpmill._attributes");
    PyObject *result = module ? PyObject_CallMethod(module, function, "Os", object, name) : NULL;
    Py_XDECREF(module);
    return result;
}

static bool read_attributes(PyObject *object, const char *name, wm_tensor *t) {
    PyObject *fields = call_fallback("describe", object, name);
    unsigned long long address = 0;
    const bool is_read =
        fields && PyArg_ParseTuple(fields, "Kiiii(LLLL)(LLLL)", &address, &t->type, &t->device, &t->device_index,
                                   &t->rank, &t->shape[0], &t->shape[1], &t->shape[2], &t->shape[3], &t->strides[0],
                                   &t->strides[1], &t->strides[2], &t->strides[3]);
    t->data = (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
    Py_XDECREF(fields);
    return is_read;
}

static int32_t type_of(DLDataType dtype) {
    static const DLDataType TYPES[] = {
        [WM_E4M3] = {kDLFloat8_e4m3fn, 8, 1}, [WM_E5M2] = {kDLFloat8_e5m2, 8, 1}, [WM_BF16] = {kDLBfloat, 16, 1},
        [WM_FP16] = {kDLFloat, 16, 1},        [WM_FP32] = {kDLFloat, 32, 1},      [WM_INT32] = {kDLInt, 32, 1},
        [WM_INT64] = {kDLInt, 64, 1},         [WM_FP64] = {kDLFloat, 64, 1},      [WM_INT8] = {kDLInt, 8, 1},
    };
    for (int32_t type = WM_E4M3; type <= WM_INT8; type++)
        if (dtype.code == TYPES[type].code && dtype.bits == TYPES[type].bits && dtype.lanes == 1)
            return type;
    return WM_NONE;
}

bool read_tensor(PyObject *object, const char *name, wm_tensor *tensor) {
    *tensor = (wm_tensor){0};
    if (object == Py_None)
        return true;
    const DLPackExchangeAPI *table = exchange_table(object);
    DLTensor view;
    if (!table || table->dltensor_from_py_object_no_sync(object, &view) != 0) {
        PyErr_Clear();
        return read_attributes(object, name, tensor);
    }
    const DLDeviceType device = view.device.device_type;
    tensor->type = type_of(view.dtype);
    /* The slow path also words the refusals, since it can name the type and the device as the user knows them. */
    if (!tensor->type || view.ndim > WM_MAX_RANK || (device != kDLCPU && device != kDLCUDA) ||
        (view.ndim && !view.strides))
        return read_attributes(object, name, tensor);
    tensor->data = view.data ? (char *)view.data + view.byte_offset : NULL;
    tensor->device = device == kDLCUDA ? WM_CUDA : WM_CPU;
    tensor->device_index = view.device.device_id;
    tensor->rank = view.ndim;
    for (int i = 0; i < view.ndim; i++) {
        tensor->shape[i] = view.shape[i];
        tensor->strides[i] = view.strides[i];
    }
    return true;
}

bool read_operand(PyObject *object, const char *name, const char *scale_name, wm_tensor *data, wm_tensor *scale,
                  PyObject **source) {
    PyObject *scale_object = Py_None;
    *source = object;
    const bool is_tuple = PyTuple_Check(object);
    if (is_tuple || PyList_Check(object)) {
        const Py_ssize_t items = is_tuple ? PyTuple_Size(object) : PyList_Size(object);
        if (items != 2) {
            PyErr_Format(PyExc_ValueError, "%s has %zd items: it must be a (data, scale) pair", name, items);
            return false;
        }
        *source = is_tuple ? PyTuple_GetItem(object, 0) : PyList_GetItem(object, 0);
        scale_object = is_tuple ? PyTuple_GetItem(object, 1) : PyList_GetItem(object, 1);
    }
    return read_tensor(*source, name, data) && read_tensor(scale_object, scale_name, scale);
}

bool current_stream(PyObject *object, const wm_tensor *tensor, void **stream) {
    *stream = NULL;
    if (tensor->device != WM_CUDA)
        return true;
    const DLPackExchangeAPI *table = exchange_table(object);
    if (table)
        return table->current_work_stream(kDLCUDA, tensor->device_index, stream) == 0;
    PyObject *handle = call_fallback("current_stream", object, "");
    if (handle)
        *stream = PyLong_AsVoidPtr(handle);
    Py_XDECREF(handle);
    return !PyErr_Occurred();
}

PyObject *new_workspace(PyObject *like, int64_t bytes, void **data) {
    PyObject *module = PyImport_ImportModule("warpmill._attributes");
    PyObject *owner = module ? PyObject_CallMethod(module, "new_workspace", "OL", like, (long long)bytes) : NULL;
    Py_XDECREF(module);
    wm_tensor tensor;
    if (owner && read_tensor(owner, "workspace", &tensor)) {
        *data = tensor.data;
        return owner;
    }
    Py_XDECREF(owner);
    return NULL;
}

bool read_tensors(PyObject *object, const char *name, Py_ssize_t count, const wm_tensor **tensors) {
    *tensors = NULL;
    if (object == Py_None)
        return true;
    if (!PyList_Check(object) || PyList_Size(object) != count) {
        PyErr_Format(PyExc_ValueError, "%s is not a list of %zd matrices: it must have one for each problem", name,
                     count);
        return false;
    }
    wm_tensor *items = PyMem_Calloc((size_t)count + 1, sizeof *items);
    if (!(*tensors = items)) {
        PyErr_NoMemory();
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        char item_name[32];
        PyOS_snprintf(item_name, sizeof item_name, "%s[%zd]", name, i);
        PyObject *item = PyList_GetItem(object, i);
        if (!item || !read_tensor(item, item_name, &items[i]))
            return false;
    }
    return true;
}
