// The handlers by which a program that XLA has compiled calls our back ends. They need XLA's FFI
// headers and nothing of TensorFlow, so JAX can call them too.
#pragma once

#include "xla/ffi/api/ffi.h"

// The operands of the custom call are some variables and then some inputs. Its attributes are
//   action     what to do: see Run in actions.h
//   text       the description that the action takes, such as the lines of core/call.h
//   variables  how many of the operands are variables
XLA_FFI_DECLARE_HANDLER_SYMBOL(TsoCallOnCpu);
#ifdef TSO_WITH_CUDA
XLA_FFI_DECLARE_HANDLER_SYMBOL(TsoCallOnGpu);
#endif
