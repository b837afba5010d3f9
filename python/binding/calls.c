#include "calls.h"

#include "fields.h"
#include "prepare.h"

static PyObject *list_plans(const call *c, const char *arch) {
    size_t total = 0;
    if (!c->operation->plans)
        return PyErr_Format(PyExc_ValueError, "the call has one kernel, and no plans");
    CALL_OR_RAISE(c->operation->plans(c->args, &c->options, arch, NULL, 0, &total));
    wm_plan_info *plans = PyMem_Calloc(total, sizeof *plans);
    if (!plans)
        return PyErr_NoMemory();
    plans->struct_size = sizeof *plans;
    const wm_status status = c->operation->plans(c->args, &c->options, arch, plans, total, &total);
    PyObject *list = status == WM_OK ? PyList_New((Py_ssize_t)total) : raise_status(status);
    for (size_t i = 0; list && i < total; i++) {
        const wm_plan_info *p = &plans[i];
        PyObject *item =
            Py_BuildValue("sdsNiiiiL", p->name, p->estimated_us, p->reason, PyBool_FromLong(p->tuned), p->blocks,
                          p->threads, p->cluster_blocks, p->shared_bytes, (long long)p->workspace_bytes);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) != 0)
            Py_CLEAR(list);
    }
    PyMem_Free(plans);
    return list;
}

static PyObject *compile_kernel(const call *c, const char *arch) {
    wm_kernel_info info = WM_INIT(wm_kernel_info);
    if (!c->operation->compile)
        return PyErr_Format(PyExc_ValueError, "%s cannot be compiled beforehand", c->operation->name);
    CALL_OR_RAISE(c->operation->compile(c->args, &c->options, arch, &info));
    return Py_BuildValue("sNLsN", info.key, PyBool_FromLong(info.was_cached), (long long)info.cubin_bytes, info.log,
                         PyBool_FromLong(info.was_bundled != 0));
}

static PyObject *gather_kernels(call *c, const char *arch, PyObject *capsule) {
    if (!c->operation->compile)
        return PyErr_Format(PyExc_ValueError, "%s cannot be compiled beforehand", c->operation->name);
    if (!(c->options.gather = PyCapsule_GetPointer(capsule, KERNEL_SET)))
        return NULL;
    CALL_OR_RAISE(c->operation->compile(c->args, &c->options, arch, NULL));
    Py_RETURN_NONE;
}

static wm_status size_workspace(const call *c, int64_t *bytes) {
    const operation *o = c->operation;
    *bytes = 0;
    return o->workspace_at ? (o->quick_workspace ? o->quick_workspace : o->workspace)(c->args, &c->options, bytes)
                           : WM_OK;
}

static PyObject *count_bytes(const call *c) {
    int64_t bytes;
    CALL_OR_RAISE(size_workspace(c, &bytes));
    return PyLong_FromLongLong(bytes);
}

static PyObject *describe_layout(const call *c) {
    int64_t bytes, packing;
    if (!c->operation->layout)
        return PyErr_Format(PyExc_ValueError, "%s packs nothing", c->operation->name);
    CALL_OR_RAISE(c->operation->layout(c->args, &bytes, &packing));
    return Py_BuildValue("LL", (long long)bytes, (long long)packing);
}

/* An inquiry is a tuple: the question, the architecture, and a list that takes the answer, or None. The question is
 * whether to compile, or None for the size of the workspace, or an ellipsis for a layout, or a set that gathers the
 * kernels. */
static PyObject *answer(call *c) {
    const char *arch;
    if (!has_count(PyTuple_Size(c->inquiry), 3) || !read_text(PyTuple_GetItem(c->inquiry, 1), "arch", &arch))
        return NULL;
    PyObject *question = PyTuple_GetItem(c->inquiry, 0);
    PyObject *found = question == Py_True       ? compile_kernel(c, arch)
                      : question == Py_False    ? list_plans(c, arch)
                      : question == Py_None     ? count_bytes(c)
                      : question == Py_Ellipsis ? describe_layout(c)
                                                : gather_kernels(c, arch, question);
    PyObject *answers = PyTuple_GetItem(c->inquiry, 2);
    const bool is_given = found && (answers == Py_None || PyList_Append(answers, found) == 0);
    Py_XDECREF(found);
    return is_given ? Py_NewRef(Py_None) : NULL;
}

static PyObject *launch(const call *c, void *stream) {
    CALL_OR_RAISE(c->operation->run(c->args, &c->options, stream));
    PyObject *written = written_tensors(c);
    const bool is_done = written && bump_versions(written);
    Py_XDECREF(written);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

typedef struct {
    void *data;
    int64_t bytes;
} workspace;

static PyObject *launch_in_own_workspace(call *c, workspace *room, int64_t needed, void *stream) {
    const wm_tensor *t = &c->workspace;
    int64_t bytes = element_bytes(t);
    bool is_contiguous = true;
    for (int i = t->rank - 1; i >= 0; bytes *= t->shape[i--])
        is_contiguous &= t->shape[i] <= 1 || t->strides[i] * element_bytes(t) == bytes;
    if (!is_contiguous || t->device != c->first->device || t->device_index != c->first->device_index)
        return PyErr_Format(PyExc_ValueError, "workspace is %s: it must be contiguous, and on the call's device",
                            is_contiguous ? "elsewhere" : "not contiguous");
    if (bytes < needed)
        return PyErr_Format(PyExc_ValueError, "workspace has %lld bytes: this call needs %lld", (long long)bytes,
                            (long long)needed);
    *room = (workspace){t->data, needed};
    return launch(c, stream);
}

static PyObject *run(call *c) {
    const operation *o = c->operation;
    workspace *room = o->workspace_at ? (workspace *)(c->args + o->workspace_at) : NULL;
    void *stream = NULL;
    if (c->inquiry) {
        if (room)
            room->bytes = INT64_MAX;
        return answer(c);
    }
    const bool is_on_gpu = c->first && c->first->device == WM_CUDA;
    if (is_on_gpu && !current_stream(c->first_object, c->first, &stream))
        return NULL;
    int64_t bytes = 0;
    const wm_status status = is_on_gpu ? size_workspace(c, &bytes) : WM_OK;
    if (status != WM_OK)
        return raise_status(status);
    if (!room || !c->first)
        return launch(c, stream);
    if (c->workspace.type)
        return launch_in_own_workspace(c, room, bytes, stream);
    if (!bytes)
        return launch(c, stream);
    room->bytes = bytes;
    /* The allocator hands the memory on only to later work on the same stream, so it can be given back at once. */
    PyObject *owner = new_workspace(c->first_object, bytes, &room->data);
    PyObject *result = owner ? launch(c, stream) : NULL;
    Py_XDECREF(owner);
    return result;
}

static PyObject *hand_to_torch(const call *c, PyObject *const *v, Py_ssize_t count, PyObject *keywords) {
    PyObject *fields = PyDict_New();
    for (Py_ssize_t i = 0; fields && keywords && i < PyTuple_Size(keywords); i++)
        if (PyDict_SetItem(fields, PyTuple_GetItem(keywords, i), v[count + i]) != 0)
            Py_CLEAR(fields);
    PyObject *module = fields ? PyImport_ImportModule("warpmill._torch.operators") : NULL;
    PyObject *result = module ? PyObject_CallMethod(module, "divert", "sOO", c->operation->name, v[0], fields) : NULL;
    Py_XDECREF(module);
    Py_XDECREF(fields);
    return result;
}

PyObject *call_operation(PyObject *row, PyObject *const *v, Py_ssize_t count, PyObject *keywords) {
    call c;
    c.operation = &operations[PyLong_AsLong(row)];
    if ((count != 2 && !has_count(count, 1)) || !read_options(v[0], &c.options, &c.inquiry))
        return NULL;
    c.checks = (tensor_checks){.must_be_plain = count == 1 && !c.inquiry, .must_have_memory = !c.inquiry};
    if (!begin_checks(&c.checks))
        return NULL;
    PyObject *result = !read_fields(&c, keywords, v + count) ? NULL
                       : c.checks.needs_operator             ? hand_to_torch(&c, v, count, keywords)
                                                             : run(&c);
    release_fields(&c);
    return result;
}
