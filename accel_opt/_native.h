// What our handlers of XLA's foreign calls share. They take its C interface, as the C++ one is slow to compile.

#pragma once

#include "xla/ffi/api/c_api.h"

// XLA first calls a handler only to ask for its version. Returns whether this is that call.
inline bool answer_inquiry(XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return true;
}

inline XLA_FFI_Buffer* input(XLA_FFI_CallFrame* frame, int n) {
  return static_cast<XLA_FFI_Buffer*>(frame->args.args[n]);
}

inline XLA_FFI_Buffer* output(XLA_FFI_CallFrame* frame, int n) {
  return static_cast<XLA_FFI_Buffer*>(frame->rets.rets[n]);
}

template <typename T>
T* values(XLA_FFI_Buffer* buffer) {
  return static_cast<T*>(buffer->data);
}

inline XLA_FFI_Error* error(XLA_FFI_CallFrame* frame, const char* message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                    XLA_FFI_Error_Code_ABORTED};
  return frame->api->XLA_FFI_Error_Create(&args);
}
