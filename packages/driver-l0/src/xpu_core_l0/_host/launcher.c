/* The launcher of every kernel, whatever its signature.
 *
 * It converts the common kinds of value itself. Anything else, and so every wrong value, goes to the Python subclass in
 * _launcher.py, which also words all errors.
 */

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

/* The headers of Python 3.12 and early 3.13 take None for immortal, which it is not before 3.12. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

#include <pthread.h>
#include <stdbool.h>
#include <string.h>

#include "arguments.h"

/* Level Zero passes at most 2048 bytes of arguments, so no kernel has more. */
#define MAX_PARAMS 2048

typedef struct {
    uint32_t (*set_argument)(void *kernel, uint32_t index, size_t size, const void *value);
    uint32_t (*append_launch)(void *list, void *kernel, const void *grid, void *signal, uint32_t waits, void *events);
    uint32_t (*append_barrier)(void *list, void *signal, uint32_t waits, void *events);
    SubmitFunction submit;
    void *kernel;
    void *sycl_kernel;
    uint32_t max_grid[3];
    uint32_t group_size;
} Binding;

typedef struct {
    PyObject_HEAD
    Binding binding;
    Param *params;
    size_t count, visible;
    /* A kernel object holds its arguments, so setting them and launching is one step. */
    pthread_mutex_t mutex;
    bool open;
} Launcher;

/* What launchers share with the owner of a command list, who holds it in a `with` block to use the list itself. */
typedef struct {
    PyObject_HEAD
    pthread_mutex_t mutex;
    unsigned long long list; /* 0 while it takes no commands */
    PyObject *launchers;     /* a set of those that are recorded on it */
} Recording;

/* Giving up the GIL costs a tenth of a launch, so that is done only to wait. */
static void lock(pthread_mutex_t *mutex) {
    if (pthread_mutex_trylock(mutex)) {
        Py_BEGIN_ALLOW_THREADS
        pthread_mutex_lock(mutex);
        Py_END_ALLOW_THREADS
    }
}

static PyObject *is_xpu_name, *data_ptr_name;
/* A Recording for each open command list, by its stream, which is negative. */
static PyObject *recordings;
static PyTypeObject *recording_type;
/* The stream of the command list that takes every launch for a queue, or NULL. */
static PyObject *capturing;

/* Conversions return false for a value that they leave to Python, perhaps with an exception set. */

static bool convert_unsigned(PyObject *object, uint32_t bits, uint64_t *value) {
    if (!PyLong_Check(object))
        return false;
    *value = PyLong_AsUnsignedLongLong(object);
    if (*value == UINT64_MAX && PyErr_Occurred())
        return false;
    return bits == 64 || *value >> bits == 0;
}

static bool convert_signed(PyObject *object, uint32_t bits, uint64_t *value) {
    int overflow;
    if (!PyLong_Check(object))
        return false;
    long long number = PyLong_AsLongLongAndOverflow(object, &overflow);
    *value = (uint64_t)number;
    return !overflow && (bits == 64 || (number >= -(1LL << (bits - 1)) && number < 1LL << (bits - 1)));
}

static bool convert_float(PyObject *object, uint32_t size_bytes, uint64_t *value) {
    if (!PyFloat_CheckExact(object) || size_bytes < 4)
        return false;
    double wide = PyFloat_AsDouble(object);
    float narrow = (float)wide;
    *value = 0;
    memcpy(value, size_bytes == 8 ? (void *)&wide : (void *)&narrow, size_bytes);
    return true;
}

static bool convert_pointer(PyObject *object, uint64_t *value) {
    if (object == Py_None) {
        *value = 0;
        return true;
    }
    if (PyLong_CheckExact(object))
        return convert_unsigned(object, 64, value);
    PyObject *is_xpu = PyObject_GetAttr(object, is_xpu_name);
    Py_XDECREF(is_xpu);
    if (is_xpu != Py_True)
        return false;
    PyObject *address = PyObject_CallMethodObjArgs(object, data_ptr_name, NULL);
    bool converted = address && convert_unsigned(address, 64, value);
    Py_XDECREF(address);
    return converted;
}

static bool convert(const Param *param, PyObject *object, uint64_t *value) {
    switch (param->kind) {
    case KIND_POINTER:
        return convert_pointer(object, value);
    case KIND_SIGNED:
        return convert_signed(object, param->bits, value);
    case KIND_UNSIGNED:
        return convert_unsigned(object, param->bits, value);
    case KIND_FLOAT:
        return convert_float(object, param->size_bytes, value);
    default:
        return false;
    }
}

static bool convert_all(Launcher *self, PyObject *args, Launch *launch, long long *stream, uint64_t *values) {
    uint64_t number;
    if ((size_t)PyTuple_Size(args) != 4 + self->visible)
        return false;
    for (int axis = 0; axis < 3; axis++) {
        if (!convert_unsigned(PyTuple_GetItem(args, axis), 32, &number) || number > self->binding.max_grid[axis])
            return false;
        launch->grid[axis] = (uint32_t)number;
    }
    if (!convert_signed(PyTuple_GetItem(args, 3), 64, &number) || !number)
        return false;
    *stream = (long long)number;
    for (size_t index = 0; index < self->visible; index++)
        if (!convert(&self->params[index], PyTuple_GetItem(args, 4 + (Py_ssize_t)index), &values[index]))
            return false;
    return true;
}

/* `_pack` raises, or returns the grid, the stream and the values as 64-bit words. */
static bool convert_in_python(Launcher *self, PyObject *args, Launch *launch, long long *stream, uint64_t *values) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    PyObject *packed = PyObject_CallMethod((PyObject *)self, "_pack", "(O)", args);
    if (!packed)
        return false;
    uint64_t head[4];
    bool whole = PyBytes_Check(packed) && (size_t)PyBytes_Size(packed) == 8 * (4 + self->visible);
    if (whole) {
        memcpy(head, PyBytes_AsString(packed), sizeof head);
        memcpy(values, PyBytes_AsString(packed) + sizeof head, 8 * self->visible);
        for (int axis = 0; axis < 3; axis++)
            launch->grid[axis] = (uint32_t)head[axis];
        *stream = (long long)head[3];
    } else {
        PyErr_SetString(PyExc_SystemError, "_pack returned the wrong number of bytes");
    }
    Py_DECREF(packed);
    return whole;
}

/* `_fail` always raises. */
static PyObject *fail(Launcher *self, const char *what, uint32_t code, const char *detail) {
    return PyObject_CallMethod((PyObject *)self, "_fail", "sIy", what, code, detail);
}

static PyObject *launch_on_queue(Launcher *self, void *queue, const Launch *launch) {
    char error[ERROR_BYTES];
    bool open, failed;
    lock(&self->mutex);
    open = self->open;
    failed = open && self->binding.submit(queue, self->binding.sycl_kernel, launch, error);
    pthread_mutex_unlock(&self->mutex);
    if (!open)
        return fail(self, "closed", 0, "");
    if (failed)
        return fail(self, "sycl", 0, error);
    Py_RETURN_NONE;
}

/* Returns what failed, or NULL. The group size and the hidden arguments were set when the kernel was loaded. */
static const char *append(const Launcher *self, void *list, const Launch *launch, uint32_t *code) {
    const Binding *ze = &self->binding;
    if (!self->open)
        return "closed";
    for (uint32_t index = 0; index < self->visible; index++) {
        const Param *param = &self->params[index];
        const uint64_t *value = &launch->values[index];
        /* A null pointer is passed as no value: older drivers refuse the address 0. */
        bool null = param->kind == KIND_POINTER && !*value;
        if ((*code = ze->set_argument(ze->kernel, index, param->size_bytes, null ? NULL : value)))
            return "zeKernelSetArgumentValue";
    }
    if ((*code = ze->append_launch(list, ze->kernel, launch->grid, NULL, 0, NULL)))
        return "zeCommandListAppendLaunchKernel";
    /* Commands on a list may overlap unless a barrier parts them. */
    if ((*code = ze->append_barrier(list, NULL, 0, NULL)))
        return "zeCommandListAppendBarrier";
    return NULL;
}

static PyObject *launch_on_list(Launcher *self, PyObject *stream, const Launch *launch) {
    PyObject *key = PyNumber_Index(stream);
    PyObject *found = key ? PyDict_GetItem(recordings, key) : NULL;
    Py_XDECREF(key);
    const char *failed = "list";
    uint32_t code = 0;
    if (found && Py_IS_TYPE(found, recording_type)) {
        Recording *recording = (Recording *)Py_NewRef(found);
        lock(&recording->mutex);
        if (recording->list && PySet_Add(recording->launchers, (PyObject *)self) == 0) {
            lock(&self->mutex);
            failed = append(self, (void *)recording->list, launch, &code);
            pthread_mutex_unlock(&self->mutex);
        }
        pthread_mutex_unlock(&recording->mutex);
        Py_DECREF(found);
    }
    if (!failed)
        Py_RETURN_NONE;
    return PyErr_Occurred() ? NULL : fail(self, failed, code, "");
}

static PyObject *launcher_call(PyObject *object, PyObject *args, PyObject *keywords) {
    Launcher *self = (Launcher *)object;
    if (keywords && PyDict_Size(keywords))
        return fail(self, "keywords", 0, "");
    if (!self->open)
        return fail(self, "closed", 0, "");
    uint64_t values[self->count + 1];
    memset(values + self->visible, 0, 8 * (self->count - self->visible));
    Launch launch = {{0}, self->binding.group_size, self->count, self->params, values};
    long long stream;
    if (!convert_all(self, args, &launch, &stream, values) && !convert_in_python(self, args, &launch, &stream, values))
        return NULL;
    if (!launch.grid[0] || !launch.grid[1] || !launch.grid[2])
        Py_RETURN_NONE;
    if (stream < 0)
        return launch_on_list(self, PyTuple_GetItem(args, 3), &launch);
    if (capturing)
        return launch_on_list(self, capturing, &launch);
    return launch_on_queue(self, (void *)stream, &launch);
}

static int launcher_init(PyObject *object, PyObject *args, PyObject *keywords) {
    Launcher *self = (Launcher *)object;
    const char *binding, *params;
    Py_ssize_t binding_bytes, params_bytes, visible;
    (void)keywords;
    /* No "y#": built with the headers of Python 3.13, that format fails in earlier ones, which load this module too. */
    PyObject *binding_object, *params_object;
    if (!PyArg_ParseTuple(args, "SSn", &binding_object, &params_object, &visible) ||
        PyBytes_AsStringAndSize(binding_object, (char **)&binding, &binding_bytes) ||
        PyBytes_AsStringAndSize(params_object, (char **)&params, &params_bytes))
        return -1;
    size_t count = (size_t)params_bytes / sizeof(Param);
    if (self->params || binding_bytes != sizeof(Binding) || count > MAX_PARAMS || (size_t)visible > count) {
        PyErr_SetString(PyExc_SystemError, "the native launcher does not match its Python side; reinstall the package");
        return -1;
    }
    if (!(self->params = PyMem_Malloc((size_t)params_bytes + 1))) {
        PyErr_NoMemory();
        return -1;
    }
    memcpy(&self->binding, binding, sizeof(Binding));
    memcpy(self->params, params, (size_t)params_bytes);
    self->count = count;
    self->visible = (size_t)visible;
    pthread_mutex_init(&self->mutex, NULL);
    self->open = true;
    return 0;
}

static PyObject *launcher_shut(PyObject *object, PyObject *unused) {
    Launcher *self = (Launcher *)object;
    bool was_open;
    (void)unused;
    lock(&self->mutex);
    was_open = self->open;
    self->open = false;
    pthread_mutex_unlock(&self->mutex);
    return PyBool_FromLong(was_open);
}

static void launcher_dealloc(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyMem_Free(((Launcher *)object)->params);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static PyMethodDef launcher_methods[] = {
    {"_shut", launcher_shut, METH_NOARGS, "Wait for a launch in progress and refuse later ones. True the first time."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot launcher_slots[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_init, launcher_init},       {Py_tp_call, launcher_call},
    {Py_tp_dealloc, launcher_dealloc}, {Py_tp_methods, launcher_methods}, {0, NULL},
};

static PyType_Spec launcher_spec = {
    .name = "xpu_core_l0._native.Launcher",
    .basicsize = sizeof(Launcher),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = launcher_slots,
};

static PyObject *recording_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Recording *self = (Recording *)PyType_GenericNew(type, args, keywords);
    if (self) {
        pthread_mutex_init(&self->mutex, NULL);
        if (!(self->launchers = PySet_New(NULL)))
            Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static PyObject *recording_enter(PyObject *self, PyObject *unused) {
    (void)unused;
    lock(&((Recording *)self)->mutex);
    Py_RETURN_NONE;
}

static PyObject *recording_exit(PyObject *self, PyObject *error) {
    (void)error;
    pthread_mutex_unlock(&((Recording *)self)->mutex);
    Py_RETURN_NONE;
}

static void recording_dealloc(PyObject *self) {
    Py_XDECREF(((Recording *)self)->launchers);
    PyObject_Free(self);
    Py_DECREF(recording_type);
}

static PyMethodDef recording_methods[] = {
    {"__enter__", recording_enter, METH_NOARGS, NULL},
    {"__exit__", recording_exit, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef recording_members[] = {
    {"list", T_ULONGLONG, offsetof(Recording, list), 0, NULL},
    {"launchers", T_OBJECT_EX, offsetof(Recording, launchers), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyType_Slot recording_slots[] = {
    {Py_tp_new, recording_new},         {Py_tp_dealloc, recording_dealloc}, {Py_tp_methods, recording_methods},
    {Py_tp_members, recording_members}, {0, NULL},
};

static PyType_Spec recording_spec = {
    .name = "xpu_core_l0._native.Recording",
    .basicsize = sizeof(Recording),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = recording_slots,
};

static PyObject *capture(PyObject *module, PyObject *stream) {
    PyObject *before = capturing;
    (void)module;
    capturing = stream == Py_None ? NULL : Py_NewRef(stream);
    Py_XDECREF(before);
    Py_RETURN_NONE;
}

static PyMethodDef module_methods[] = {
    {"capture", capture, METH_O, "Send every launch for a queue to the command list with this stream. None ends that."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, .m_name = "xpu_core_l0._native", .m_size = -1,
                                        .m_methods = module_methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&module_definition);
    PyObject *launcher_type = PyType_FromSpec(&launcher_spec);
    recording_type = (PyTypeObject *)PyType_FromSpec(&recording_spec);
    is_xpu_name = PyUnicode_InternFromString("is_xpu");
    data_ptr_name = PyUnicode_InternFromString("data_ptr");
    recordings = PyDict_New();
    if (!module || !is_xpu_name || !data_ptr_name || PyModule_AddObjectRef(module, "Launcher", launcher_type) < 0 ||
        PyModule_AddObjectRef(module, "Recording", (PyObject *)recording_type) < 0 ||
        PyModule_AddObjectRef(module, "recordings", recordings) < 0)
        Py_CLEAR(module);
    Py_XDECREF(launcher_type);
    return module;
}
