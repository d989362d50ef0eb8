/* Finds CPython and PyTorch in this process, and works out where CPython keeps what. */
#include "python.h"

#define OLDEST_MINOR 10
#define FIRST_PUBLISHING_MINOR 13
#define NEWEST_MINOR 15

struct python python;
int (*_Atomic autograd_task)(void);
static _Atomic enum python_support support;

#define OBJECTS .thread_next = 8, .thread_interpreter = 16, .object_type = 8, .bytes_length = 16, .bytes_data = 32, \
                .text_length = 16, .text_state = 32, .text_width_bit = 2

/* From the headers of 3.10, 3.11 and 3.12, for 64-bit machines. From 3.11 on, `code_name` is the qualified
 * name, as py-spy gives it, so that a line has one name whether it launched or was sampled. */
static const struct layout UNPUBLISHED[] = {
    {OBJECTS, .thread_frame = 24, .frame_previous = 24, .frame_code = 32, .frame_instruction = 96, .code_file = 104,
     .code_name = 112, .code_lines = 120, .code_first_line = 40, .text_ascii_data = 48, .text_wide_data = 72},
    {OBJECTS, .thread_frame = 56, .has_cframe = true, .cframe_frame = 8, .frame_previous = 48, .frame_code = 32,
     .frame_instruction = 56, .code_file = 112, .code_name = 128, .code_lines = 136, .code_first_line = 72,
     .code_bytecode = 184, .text_ascii_data = 48, .text_wide_data = 72},
    {OBJECTS, .thread_frame = 56, .has_cframe = true, .cframe_frame = 0, .frame_previous = 8, .frame_code = 0,
     .frame_instruction = 56, .frame_owner = 70, .code_file = 112, .code_name = 128, .code_lines = 136,
     .code_first_line = 68, .code_version = 92, .code_bytecode = 192, .text_ascii_data = 40, .text_wide_data = 56},
};

/* `_PyRuntime` begins with `_Py_DebugOffsets`. These are the bytes at which that has each offset, in 3.13, 3.14 and
 * 3.15; 0 is for none. */
static const struct {
    size_t *offset;
    uint16_t places[NEWEST_MINOR - FIRST_PUBLISHING_MINOR + 1];
} PUBLISHED[] = {
    {&python.at.thread_next, {168, 192, 192}},
    {&python.at.thread_interpreter, {176, 200, 200}},
    {&python.at.thread_frame, {184, 208, 208}},
    {&python.at.frame_previous, {232, 256, 320}},
    {&python.at.frame_code, {240, 264, 328}},
    {&python.at.frame_instruction, {248, 272, 336}},
    {&python.at.frame_owner, {264, 288, 352}},
    {&python.at.frame_bytecode_index, {0, 304, 368}},
    {&python.at.code_file, {280, 320, 384}},
    {&python.at.code_name, {296, 336, 400}},
    {&python.at.code_lines, {304, 344, 408}},
    {&python.at.code_first_line, {312, 352, 416}},
    {&python.at.code_bytecode, {344, 384, 448}},
    {&python.at.code_bytecodes, {0, 392, 456}},
    {&python.at.object_type, {360, 408, 472}},
    {&python.at.bytes_length, {520, 600, 696}},
    {&python.at.bytes_data, {528, 608, 704}},
    {&python.at.text_state, {544, 624, 720}},
    {&python.at.text_length, {552, 632, 728}},
    {&python.at.text_ascii_data, {560, 640, 736}},
};

static bool read_published(const void *runtime) {
    struct {
        char cookie[8];
        uint64_t version, free_threaded, rest[96];
    } published;
    if (!runtime) return false;
    memcpy(&published, runtime, sizeof published);
    /* The table's own layout is settled only by a version's final release. */
    bool is_final = (published.version & 0xf0) == 0xf0;
    if (memcmp(published.cookie, "xdebugpy", 8) || !is_final) return false;
    for (size_t i = 0; i < COUNT(PUBLISHED); i++) {
        size_t place = PUBLISHED[i].places[python.minor - FIRST_PUBLISHING_MINOR];
        if (place) memcpy(PUBLISHED[i].offset, (char *)&published + place, sizeof(size_t));
        if (*PUBLISHED[i].offset > MAX_OFFSET) return false;
    }
    /* These three are not published. They are as in the headers of all three versions. */
    python.at.code_version = python.at.code_first_line + 24;
    python.at.text_wide_data = python.at.text_ascii_data + 16;
    python.at.text_width_bit = published.free_threaded && python.minor >= 14 ? 8 : 2;
    return true;
}

static enum python_support examine(void *library) {
    const char *(*version)(void) = dlsym(library, "Py_GetVersion");
    if (!version) return NO_PYTHON;
    python.minor = starts_with(version(), "3.") ? atoi(version() + 2) : 0;
    /* Before 3.13, a build that traces references has larger objects. */
    bool is_debug_build = dlsym(library, "_Py_NegativeRefcount") ||
                          (python.minor < FIRST_PUBLISHING_MINOR && dlsym(library, "_Py_ForgetReference"));
    if (python.minor < OLDEST_MINOR || python.minor > NEWEST_MINOR || is_debug_build) return UNKNOWN_PYTHON;
    struct layout *at = &python.at;
    if (python.minor < FIRST_PUBLISHING_MINOR) *at = UNPUBLISHED[python.minor - OLDEST_MINOR];
    else if (!read_published(dlsym(library, "_PyRuntime"))) return UNKNOWN_PYTHON;
    at->frame_size = MAX(MAX(at->frame_previous, at->frame_code), at->frame_instruction) + sizeof(uintptr_t);
    at->frame_size = MAX(at->frame_size, MAX(at->frame_owner + 1, at->frame_bytecode_index + sizeof(int32_t)));
    at->code_size = MAX(MAX(at->code_file, at->code_name), MAX(at->code_lines, at->code_bytecodes));
    at->code_size = MAX(at->code_size, MAX(at->code_first_line, at->code_version)) + sizeof(uintptr_t);
    python.code_type = (uintptr_t)dlsym(library, "PyCode_Type");
    python.text_type = (uintptr_t)dlsym(library, "PyUnicode_Type");
    python.bytes_type = (uintptr_t)dlsym(library, "PyBytes_Type");
    python.this_thread = dlsym(library, "PyGILState_GetThisThreadState");
    python.main_interpreter = dlsym(library, "PyInterpreterState_Main");
    python.first_thread = dlsym(library, "PyInterpreterState_ThreadHead");
    python.is_finalizing = dlsym(library, python.minor < 13 ? "_Py_IsFinalizing" : "Py_IsFinalizing");
    bool complete = python.this_thread && python.main_interpreter && python.first_thread && python.is_finalizing;
    return complete ? KNOWN_PYTHON : UNKNOWN_PYTHON;
}

/* A program may load either library after it has started CUDA, so this is repeated while it is recorded. */
enum python_support python_search(void) {
    static bool searched_globally;
    if (!searched_globally) support = examine(RTLD_DEFAULT);
    searched_globally = true;
    void *library = support == NO_PYTHON ? OPEN_LOADED("libpython3.1") : NULL;
    if (library) support = examine(library);
    library = support == KNOWN_PYTHON && !autograd_task ? OPEN_LOADED("libtorch_cpu.so") : NULL;
    if (library) autograd_task = dlsym(library, "_ZN5torch8autograd25get_current_graph_task_idEv");
    return support;
}

/* A finalizing interpreter frees the states of the threads that are still running. */
bool python_is_running(void) { return support == KNOWN_PYTHON && !python.is_finalizing(); }
