/* The part of Triton's backend API 1.19 that this backend uses. No distribution packages Triton's
 * headers, so it is declared here. Triton's enums cross the ABI as int. */
#ifndef FERRULE_TRITON_TRITON_H
#define FERRULE_TRITON_TRITON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TRITON_API_MAJOR = 1, TRITON_API_MINOR = 19, TRITON_CONFIG_VERSION = 1 };

typedef struct triton_attributes triton_attributes;
typedef struct triton_backend triton_backend;
typedef struct triton_error triton_error; /* NULL is success; the receiver deletes any other */
typedef struct triton_input triton_input;
typedef struct triton_instance triton_instance;
typedef struct triton_label triton_label;
typedef struct triton_message triton_message;
typedef struct triton_metric triton_metric;
typedef struct triton_metric_family triton_metric_family;
typedef struct triton_model triton_model;
typedef struct triton_output triton_output;
typedef struct triton_request triton_request;
typedef struct triton_response triton_response;

enum { TRITON_INTERNAL = 1, TRITON_INVALID = 3, TRITON_UNAVAILABLE = 4, TRITON_CANCELLED = 7 };
enum { TRITON_BOOL = 1, TRITON_UINT32 = 4, TRITON_FP32 = 11, TRITON_BYTES = 13 };
enum { TRITON_HOST_MEMORY = 0, TRITON_GPU_MEMORY = 2 };
enum { TRITON_KIND_CPU = 1, TRITON_KIND_GPU = 2, TRITON_KIND_MODEL = 3 };
enum { TRITON_LOG_INFO = 0, TRITON_LOG_WARNING = 1, TRITON_LOG_ERROR = 2 };
enum { TRITON_COUNTER = 0, TRITON_GAUGE = 1 };
enum { TRITON_LAST_RESPONSE = 1, TRITON_RELEASE_ALL = 1 };
enum {
    TRITON_TEXT_PARAMETER = 0,
    TRITON_INTEGER_PARAMETER = 1,
    TRITON_BOOL_PARAMETER = 2,
    TRITON_REAL_PARAMETER = 3,
};

/* Errors, the log and JSON messages. */
triton_error *TRITONSERVER_ErrorNew(int code, const char *text);
const char *TRITONSERVER_ErrorMessage(triton_error *error);
void TRITONSERVER_ErrorDelete(triton_error *error);
triton_error *TRITONSERVER_LogMessage(int level, const char *file, int line, const char *text);
triton_error *TRITONSERVER_MessageNewFromSerializedJson(triton_message **message, const char *json,
                                                        size_t size);
triton_error *TRITONSERVER_MessageSerializeToJson(triton_message *message, const char **json,
                                                  size_t *size);
triton_error *TRITONSERVER_MessageDelete(triton_message *message);

/* Metrics. */
triton_label *TRITONSERVER_ParameterNew(const char *name, int type, const void *value);
void TRITONSERVER_ParameterDelete(triton_label *label);
triton_error *TRITONSERVER_MetricFamilyNew(triton_metric_family **family, int kind,
                                           const char *name, const char *help);
triton_error *TRITONSERVER_MetricFamilyDelete(triton_metric_family *family);
triton_error *TRITONSERVER_MetricNew(triton_metric **metric, triton_metric_family *family,
                                     triton_label **labels, uint64_t count);
triton_error *TRITONSERVER_MetricIncrement(triton_metric *metric, double change);
triton_error *TRITONSERVER_MetricDelete(triton_metric *metric);

/* The backend, its models and their instances. */
triton_error *TRITONBACKEND_ApiVersion(uint32_t *major, uint32_t *minor);
triton_error *TRITONBACKEND_BackendState(triton_backend *backend, void **state);
triton_error *TRITONBACKEND_BackendSetState(triton_backend *backend, void *state);
triton_error *TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup(triton_attributes *attributes,
                                                                      int kind, uint64_t count,
                                                                      const uint64_t *devices,
                                                                      uint64_t device_count);
triton_error *TRITONBACKEND_ModelBackend(triton_model *model, triton_backend **backend);
triton_error *TRITONBACKEND_ModelName(triton_model *model, const char **name);
triton_error *TRITONBACKEND_ModelVersion(triton_model *model, uint64_t *version);
triton_error *TRITONBACKEND_ModelRepository(triton_model *model, int *kind, const char **folder);
triton_error *TRITONBACKEND_ModelAutoCompleteConfig(triton_model *model, bool *allowed);
triton_error *TRITONBACKEND_ModelConfig(triton_model *model, uint32_t version,
                                        triton_message **config);
triton_error *TRITONBACKEND_ModelSetConfig(triton_model *model, uint32_t version,
                                           triton_message *config);
triton_error *TRITONBACKEND_ModelState(triton_model *model, void **state);
triton_error *TRITONBACKEND_ModelSetState(triton_model *model, void *state);
triton_error *TRITONBACKEND_ModelInstanceModel(triton_instance *instance, triton_model **model);
triton_error *TRITONBACKEND_ModelInstanceKind(triton_instance *instance, int *kind);
triton_error *TRITONBACKEND_ModelInstanceDeviceId(triton_instance *instance, int32_t *device);
triton_error *TRITONBACKEND_ModelInstanceState(triton_instance *instance, void **state);
triton_error *TRITONBACKEND_ModelInstanceSetState(triton_instance *instance, void *state);

/* The times are nanoseconds of the monotonic clock. */
triton_error *TRITONBACKEND_ModelInstanceReportStatistics(triton_instance *instance,
                                                          triton_request *request, bool succeeded,
                                                          uint64_t taken, uint64_t started,
                                                          uint64_t computed, uint64_t ended);
triton_error *TRITONBACKEND_ModelInstanceReportBatchStatistics(triton_instance *instance,
                                                               uint64_t size, uint64_t taken,
                                                               uint64_t started, uint64_t computed,
                                                               uint64_t ended);

/* Requests. */
triton_error *TRITONBACKEND_RequestInputCount(triton_request *request, uint32_t *count);
triton_error *TRITONBACKEND_RequestInputByIndex(triton_request *request, uint32_t index,
                                                triton_input **input);
triton_error *TRITONBACKEND_InputProperties(triton_input *input, const char **name, int *type,
                                            const int64_t **shape, uint32_t *rank, uint64_t *size,
                                            uint32_t *pieces);
triton_error *TRITONBACKEND_InputBuffer(triton_input *input, uint32_t piece, const void **data,
                                        uint64_t *size, int *memory, int64_t *device);
triton_error *TRITONBACKEND_RequestParameterCount(triton_request *request, uint32_t *count);
triton_error *TRITONBACKEND_RequestParameter(triton_request *request, uint32_t index,
                                             const char **name, int *type, const void **value);
triton_error *TRITONBACKEND_RequestOutputCount(triton_request *request, uint32_t *count);
triton_error *TRITONBACKEND_RequestOutputName(triton_request *request, uint32_t index,
                                              const char **name);
triton_error *TRITONBACKEND_RequestIsCancelled(triton_request *request, bool *cancelled);
triton_error *TRITONBACKEND_RequestRelease(triton_request *request, uint32_t flags);

/* Responses. Sending takes over the response, but not the error. */
triton_error *TRITONBACKEND_ResponseNew(triton_response **response, triton_request *request);
triton_error *TRITONBACKEND_ResponseOutput(triton_response *response, triton_output **output,
                                           const char *name, int type, const int64_t *shape,
                                           uint32_t rank);
triton_error *TRITONBACKEND_OutputBuffer(triton_output *output, void **data, uint64_t size,
                                         int *memory, int64_t *device);
triton_error *TRITONBACKEND_ResponseSend(triton_response *response, uint32_t flags,
                                         triton_error *error);

/* What the server looks for in a backend. */
#pragma GCC visibility push(default)
triton_error *TRITONBACKEND_Initialize(triton_backend *backend);
triton_error *TRITONBACKEND_Finalize(triton_backend *backend);
triton_error *TRITONBACKEND_GetBackendAttribute(triton_backend *backend,
                                                triton_attributes *attributes);
triton_error *TRITONBACKEND_ModelInitialize(triton_model *model);
triton_error *TRITONBACKEND_ModelFinalize(triton_model *model);
triton_error *TRITONBACKEND_ModelInstanceInitialize(triton_instance *handle);
triton_error *TRITONBACKEND_ModelInstanceFinalize(triton_instance *handle);
triton_error *TRITONBACKEND_ModelInstanceExecute(triton_instance *handle, triton_request **requests,
                                                 uint32_t count);
#pragma GCC visibility pop

#endif
