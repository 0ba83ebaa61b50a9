// The whole C API. The C++ compiler reads this file, and so does build_ffi.py.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Calling convention ----

// Each scalar getter is a separate function, because cffi is fastest for calls with one argument.
// Every function returns one integer. A negative one is a failure: minus the address of a
// ts_message that holds (ts_error, message, detail).
typedef int64_t ts_status; // zero, a count or a flag
typedef int64_t ts_new;    // the address of a handle that the caller now owns
typedef int64_t ts_reply;  // the address of a ts_message that the caller now owns

typedef enum ts_error {
  TS_TORCH_ERROR,
  TS_CLOSED_ERROR,
  TS_TRACE_ERROR,
  TS_TYPE_ERROR,
  TS_VALUE_ERROR,
  TS_INDEX_ERROR,
  TS_KEY_ERROR,
  TS_MEMORY_ERROR,
  TS_BUFFER_ERROR,
  TS_RAISED_BY_SCRIPT,
  TS_HOST_ERROR // the detail is the host's own exception object
} ts_error;

// Compound values cross as cells in prefix order: a container, then its items.
typedef enum ts_tag {
  TS_NONE,
  TS_BOOL,        // a
  TS_INT,         // a
  TS_FLOAT,       // a: the bits of a double
  TS_COMPLEX,     // a, b: the bits of two doubles
  TS_STR,         // a: UTF-8 data, b: its length
  TS_BYTES,       // as TS_STR, but any data (replies only)
  TS_DTYPE,       // as TS_STR, such as "float32" (requests only)
  TS_TUPLE,       // a: item count, b: cells that the items take (requests only)
  TS_LIST,        // as TS_TUPLE
  TS_DICT,        // as TS_TUPLE, with keys and values as alternating items
  TS_INSTANCE,    // as TS_DICT: the fields of a Python object (requests only)
  TS_NAMED_TUPLE, // three items: name, field names, values (replies only)
  TS_TENSOR,      // a: TensorImpl*, b: at::Tensor* (replies only)
  TS_HANDLE,      // a: a handle, b: its class name (replies only)
  TS_HOST_OBJECT, // a: PyObject*
  TS_DLPACK       // a: DLManagedTensor*, b: whether it is versioned (replies only)
} ts_tag;

typedef struct ts_cell {
  int64_t tag;
  int64_t a;
  int64_t b;
} ts_cell;

// A request: borrowed ts_cells, laid out as three words each.
typedef const int64_t *ts_request;

// A reader takes over a TS_HANDLE or TS_DLPACK cell by zeroing its `a`.
typedef struct ts_message {
  ts_cell *cells;
  void (*release)(struct ts_message *);
} ts_message;

typedef struct ts_location {
  const char *file;
  const char *function;
  int line;
} ts_location;

// What the shim needs of the interpreter. All but the first two need the lock.
typedef struct ts_host {
  int (*is_running)(void);
  int (*lock)(void);
  void (*unlock)(int token);
  void (*retain)(void *object);
  void (*release)(void *object);
  // Returns a new reference to the result or, setting *failed, to the exception.
  void *(*call)(void *callable, ts_reply arguments, int *failed);
  // Clears the exception that is set on this thread, and returns it or null.
  void *(*take_exception)(void);
  // Sets an exception on this thread, with a reference of its own.
  void (*set_exception)(void *exception);
  // Finds the innermost frame whose file starts with none of a tuple of prefixes.
  int (*locate)(void *skipped_prefixes, ts_location *found);
} ts_host;

// ---- Handles ----

typedef struct ts_tensor ts_tensor;
typedef struct ts_ddp ts_ddp;
typedef struct ts_usage ts_usage;
typedef struct ts_graph ts_graph;
typedef struct ts_node ts_node;
typedef struct ts_value ts_value;
typedef struct ts_block ts_block;
typedef struct ts_state ts_state;
typedef struct ts_activation ts_activation;
typedef struct ts_session ts_session;
typedef struct ts_code ts_code;
typedef struct ts_plan ts_plan;
typedef struct ts_object ts_object;
typedef struct ts_class ts_class;
typedef struct ts_method ts_method;
typedef struct ts_policy ts_policy;
typedef struct ts_cursor ts_cursor;
typedef struct ts_sampler ts_sampler;
typedef struct ts_options ts_options;
typedef struct ts_dataset ts_dataset;
typedef struct ts_gatherer ts_gatherer;
typedef struct ts_images ts_images;
typedef struct ts_loader ts_loader;

#pragma GCC visibility push(default)

// ---- shim.cpp ----

ts_status ts_attach(const ts_host *host, ts_request warn);
ts_status ts_release(void *handle);
ts_status ts_address(void *handle);
ts_reply ts_identity(void *handle);
ts_reply ts_live_handles(void);

// ---- tensor.cpp ----

typedef enum ts_copying { TS_COPY_IF_NEEDED, TS_COPY_ALWAYS, TS_COPY_NEVER } ts_copying;

ts_new ts_tensor_from_impl(uintptr_t impl);
ts_new ts_tensor_from_dlpack(uintptr_t managed, int versioned);
ts_new ts_tensor_copy(ts_tensor *tensor);
ts_new ts_tensor_row(ts_tensor *tensor, int64_t index);
ts_reply ts_tensor_get(ts_tensor *tensor);
ts_reply ts_tensor_describe(ts_tensor *tensor);
ts_reply ts_tensor_expose(uintptr_t impl);
ts_reply ts_tensor_dlpack_device(ts_tensor *tensor);
ts_reply ts_tensor_to_dlpack(ts_tensor *tensor, int versioned, ts_copying copying);

// ---- ddp.cpp ----

typedef enum ts_map { TS_STRS_MAP, TS_INTS_MAP } ts_map;

ts_new ts_ddp_new(void);
ts_status ts_ddp_size(ts_ddp *data, ts_map map);
ts_reply ts_ddp_items(ts_ddp *data, ts_map map);
ts_reply ts_ddp_get(ts_ddp *data, ts_map map, const char *key, size_t key_size);
ts_status ts_ddp_erase(ts_ddp *data, ts_map map, const char *key, size_t key_size);
ts_status ts_ddp_update(ts_ddp *data, ts_map map, ts_request items, int replace);

// ---- usage.cpp ----

ts_new ts_usage_new(void);
ts_reply ts_usage_contents(ts_usage *queue);

// ---- jit/ir/graph.cpp ----

typedef enum ts_part { TS_INPUTS, TS_OUTPUTS, TS_NODES, TS_BLOCKS } ts_part;

ts_new ts_graph_new(void);
ts_new ts_graph_parse(const char *text, size_t size);
ts_reply ts_graph_copy(ts_graph *graph);
ts_reply ts_graph_text(ts_graph *graph);
ts_reply ts_graph_list(ts_graph *graph, ts_part part);
ts_reply ts_graph_add_input(ts_graph *graph, const char *name, size_t size);
ts_status ts_graph_register_output(ts_graph *graph, ts_value *value);
ts_reply ts_graph_insert_constant(ts_graph *graph, ts_request constant);
ts_status ts_graph_lint(ts_graph *graph);
ts_reply ts_block_list(ts_block *block, ts_part part);

// ---- jit/ir/node.cpp ----

ts_reply ts_node_list(ts_node *node, ts_part part);
ts_reply ts_node_kind(ts_node *node);
ts_reply ts_node_text(ts_node *node);
ts_reply ts_node_attributes(ts_node *node);
ts_reply ts_node_source(ts_node *node);
ts_reply ts_node_schema(ts_node *node);
ts_status ts_node_add_input(ts_node *node, ts_value *value);
ts_status ts_node_destroy(ts_node *node);
ts_reply ts_value_debug_name(ts_value *value);
ts_status ts_value_set_debug_name(ts_value *value, const char *name, size_t size);
ts_reply ts_value_type(ts_value *value);
ts_status ts_value_set_type(ts_value *value, const char *type, size_t size);
ts_reply ts_value_node(ts_value *value);
ts_reply ts_value_uses(ts_value *value);
ts_reply ts_value_constant(ts_value *value);
ts_status ts_value_set_constant(ts_value *value, ts_request constant);
ts_status ts_value_replace_uses(ts_value *value, ts_value *replacement);

// ---- jit/tracer/state.cpp ----

typedef enum ts_flag { TS_WARN, TS_STRICT, TS_FORCE_OUTPLACE } ts_flag;

ts_new ts_state_new(void);
ts_reply ts_state_current(void);
ts_status ts_state_warn(ts_state *state);
ts_status ts_state_strict(ts_state *state);
ts_status ts_state_force_outplace(ts_state *state);
ts_status ts_state_set_flag(ts_state *state, ts_flag flag, int on);
ts_reply ts_state_graph(ts_state *state);
ts_status ts_state_set_graph(ts_state *state, ts_graph *graph);
ts_status ts_state_enter_frame(ts_state *state);
ts_status ts_state_leave_frame(ts_state *state);
ts_status ts_state_set_value(ts_state *state, ts_request variable, ts_value *value);
ts_status ts_state_del_value(ts_state *state, ts_request variable);
ts_status ts_state_has_value(ts_state *state, ts_request variable);
ts_reply ts_state_get_value(ts_state *state, ts_request variable);
ts_reply ts_state_get_output(ts_state *state, ts_request variable, size_t position);
ts_reply ts_state_create_node(ts_state *state, const char *kind, size_t size, size_t outputs);
ts_status ts_state_insert_node(ts_state *state, ts_node *node);

// ---- jit/tracer/activation.cpp ----

ts_new ts_activation_new(ts_state *state, ts_request hooks);
ts_status ts_activation_begin(ts_activation *activation);
ts_status ts_activation_set_paused(ts_activation *activation, int paused);
ts_reply ts_activation_end(ts_activation *activation);
ts_status ts_activation_abandon(ts_activation *activation);

// ---- jit/tracer/session.cpp ----

ts_new ts_session_new(ts_activation *activation, ts_request modules, int has_model);
ts_status ts_session_output(ts_session *session, ts_request result);
ts_status ts_session_enter(ts_session *session, size_t layer, ts_request arguments);
ts_status ts_session_grad_block(ts_session *session, size_t number, int enabled);
ts_status ts_session_enable_grad_block(ts_session *session, size_t number);
ts_status ts_session_leave(ts_session *session, size_t call, ts_request result);
ts_reply ts_session_operator(ts_session *session, const char *kind, size_t size,
                             ts_request arguments);
ts_status ts_session_splice(ts_session *session, ts_graph *operation, ts_request arguments,
                            ts_request results);
ts_status ts_session_is_constant(ts_session *session, uintptr_t impl);
ts_status ts_session_assign(ts_session *session, size_t layer, const char *name, size_t size,
                            ts_request tensor, int needs_copy);
ts_reply ts_session_finish(ts_session *session, const char *method, size_t size, int keep_graph);

// ---- jit/tracer/inputs.cpp ----

ts_reply ts_session_input(ts_session *session, const char *name, size_t size, ts_request example);
ts_status ts_session_fixed_input(ts_session *session, const char *name, size_t size,
                                 ts_request value);

// ---- jit/tracer/written_methods.cpp ----

ts_status ts_session_attribute(ts_session *session, size_t layer, const char *name, size_t size,
                               ts_request value);
ts_status ts_session_compile(ts_session *session, size_t layer, const char *source, size_t size);

// ---- jit/runtime/plan.cpp ----

ts_new ts_code_new(ts_graph *graph, const char *name, size_t size, int optimize);
ts_status ts_code_num_inputs(ts_code *code);
ts_status ts_code_num_outputs(ts_code *code);
ts_status ts_code_register_size(ts_code *code);
ts_reply ts_code_name(ts_code *code);
ts_reply ts_code_graph(ts_code *code);
ts_reply ts_code_constants(ts_code *code);
ts_reply ts_code_instructions(ts_code *code);
ts_new ts_plan_new(void);
ts_status ts_plan_is_set(ts_plan *plan);
ts_reply ts_plan_code(ts_plan *plan);
ts_status ts_plan_set_code(ts_plan *plan, ts_code *code);
ts_status ts_plan_clear(ts_plan *plan);
ts_status ts_plan_bind(ts_plan *plan, ts_object *self);
ts_reply ts_plan_run(ts_plan *plan, ts_request inputs);

// ---- jit/runtime/object.cpp ----

ts_reply ts_object_at(uintptr_t address);
ts_reply ts_object_type(ts_object *object);
ts_reply ts_object_get(ts_object *object, const char *name, size_t size);
ts_reply ts_object_containers(ts_object *object, const char *name, size_t size);
ts_status ts_object_set(ts_object *object, const char *name, size_t size, ts_request value);
ts_reply ts_object_deepcopy(ts_object *object, ts_request replacements);
ts_reply ts_object_shallow_copy(ts_object *object);
ts_status ts_module_train(ts_object *module, int on);
ts_status ts_module_convert(ts_object *module, ts_request tensors, ts_request device,
                            ts_request dtype, int non_blocking);
ts_reply ts_class_name(ts_class *type);
ts_reply ts_class_attributes(ts_class *type);
ts_reply ts_class_methods(ts_class *type);

// ---- jit/runtime/optimize.cpp ----

ts_reply ts_module_freeze(ts_object *module, ts_request preserved, int optimize_numerics);
ts_reply ts_module_tune(ts_object *frozen);
ts_reply ts_set_fusion_strategy(ts_request strategy);

// ---- jit/runtime/declarations.cpp ----

ts_reply ts_value_type_info(ts_value *value);
ts_reply ts_value_function(ts_value *value);
ts_reply ts_node_defaults(ts_node *node);
ts_reply ts_node_aliased_inputs(ts_node *node);
ts_reply ts_class_attribute_types(ts_class *type);
ts_reply ts_class_constants(ts_class *type);
ts_reply ts_class_functions(ts_class *type);

// ---- jit/runtime/method.cpp ----

ts_new ts_method_find(ts_object *object, const char *name, size_t size, int with_hooks);
ts_status ts_method_runs_hooks(ts_method *method);
ts_reply ts_method_signature(ts_method *method);
ts_reply ts_method_schema(ts_method *method);
ts_status ts_method_set_constant(ts_method *method, size_t position, ts_request value);
ts_reply ts_method_defaults(ts_method *method);
ts_reply ts_method_graph(ts_method *method, int inlined);
ts_reply ts_method_source(ts_method *method);
ts_reply ts_method_call(ts_method *method, ts_request arguments, ts_request keywords);

// ---- jit/runtime/policy.cpp ----

typedef enum ts_slots { TS_MODULES, TS_PARAMETERS, TS_BUFFERS, TS_ATTRIBUTES } ts_slots;

ts_new ts_policy_new(ts_slots policy);
ts_status ts_policy_all_slots(ts_slots policy);
ts_status ts_policy_valid(ts_slots policy, ts_class *type, size_t slot, ts_request value);
ts_reply ts_policy_create(ts_slots policy, ts_request cursors, ts_request value);
ts_reply ts_policy_list(ts_slots policy, ts_object *module, int recurse, int with_root);
ts_new ts_cursor_new(ts_object *module, int64_t index);
ts_reply ts_cursor_get(ts_cursor *cursor);
ts_status ts_cursor_set(ts_cursor *cursor, ts_object *module, int64_t index);

// ---- jit/runtime/archive.cpp ----

ts_reply ts_archive_load(ts_request source, ts_request device);
ts_status ts_archive_save(ts_object *module, ts_request target, ts_request extra_files);

// ---- data/sampler.cpp and data/elastic.cpp ----

typedef enum ts_remainder { TS_PAD, TS_DROP, TS_UNEVEN } ts_remainder;

ts_new ts_sampler_new_random(size_t size, size_t replicas, size_t rank, int allow_duplicates);
ts_new ts_sampler_new_elastic(size_t size, size_t replicas, size_t rank, uint64_t seed, int shuffle,
                              ts_remainder remainder, const void *weights);
ts_status ts_sampler_set_ranks(ts_sampler *elastic, size_t replicas, size_t rank);
ts_status ts_sampler_size(ts_sampler *sampler);
ts_status ts_sampler_length(ts_sampler *sampler);
ts_status ts_sampler_index(ts_sampler *sampler);
ts_status ts_sampler_epoch(ts_sampler *sampler);
ts_status ts_sampler_set_epoch(ts_sampler *sampler, size_t epoch);
ts_status ts_sampler_reset(ts_sampler *sampler, size_t size);
ts_reply ts_sampler_next(ts_sampler *sampler, size_t batch_size);
ts_reply ts_sampler_slice(ts_sampler *sampler, size_t epoch, size_t position, size_t first,
                          size_t count);

// ---- data/options.cpp ----

typedef enum ts_option {
  TS_BATCH_SIZE,
  TS_WORKERS,
  TS_MAX_JOBS,   // TS_UNSET or a count
  TS_TIMEOUT_MS, // TS_UNSET or a duration
  TS_ENFORCE_ORDERING,
  TS_DROP_LAST
} ts_option;
enum { TS_UNSET = 2147483647 };

ts_new ts_options_new(void);
ts_status ts_options_batch_size(ts_options *options);
ts_status ts_options_workers(ts_options *options);
ts_status ts_options_max_jobs(ts_options *options);
ts_status ts_options_timeout_ms(ts_options *options);
ts_status ts_options_enforce_ordering(ts_options *options);
ts_status ts_options_drop_last(ts_options *options);
ts_status ts_options_set(ts_options *options, ts_option option, size_t value);
ts_new ts_options_resolve(ts_options *options);

// ---- data/tensor_dataset.cpp and data/host_dataset.cpp ----

ts_new ts_dataset_from_columns(ts_request columns, ts_request routes, size_t rows, int fix_sizes);
ts_new ts_dataset_from_host(ts_request fetch);

// ---- data/gatherer.cpp ----

ts_new ts_gatherer_new(ts_dataset *dataset, size_t batch_size, int pin_memory);
ts_reply ts_gatherer_gather(ts_gatherer *gatherer, const char *rows, size_t count);
ts_status ts_gather_on_one_thread(void);

// ---- data/images.cpp ----

// Padding by a negative amount crops.
typedef enum ts_image_step {
  TS_PAD_CONSTANT,
  TS_PAD_EDGE,
  TS_PAD_REFLECT,
  TS_PAD_SYMMETRIC,
  TS_RANDOM_CROP,
  TS_RANDOM_FLIP
} ts_image_step;

ts_new ts_images_new(ts_request request);
ts_reply ts_images_read(ts_images *images, uintptr_t source, int64_t stride, size_t size,
                        const char *rows, size_t count, void *draws, size_t draws_per_row);

// ---- data/torch_generator.cpp ----

ts_status ts_torch_draw(uintptr_t cpu_generator, void *words, size_t count);
ts_status ts_torch_shuffle(uintptr_t cpu_generator, void *rows, size_t count);

// ---- data/loader.cpp and data/jobs.cpp ----

ts_new ts_loader_new(ts_dataset *dataset, ts_sampler *sampler, ts_options *options, int with_mask,
                     int pin_memory);
ts_status ts_loader_set_dataset(ts_loader *loader, ts_dataset *dataset);
ts_status ts_loader_begin(ts_loader *loader, size_t epoch, size_t position, size_t size,
                          ts_request stream);
ts_reply ts_loader_next(ts_loader *loader, size_t pass, size_t received, int interrupted);
ts_status ts_loader_join(ts_loader *loader);
ts_status ts_loaders_stop(int wait_ms);

// ---- workarounds/private_generator.cpp ----

ts_reply ts_call_with_private_generator(ts_request function, uint64_t seed);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
