// nn.LSTM checks the sizes of its input and state in Python, which a trace does not keep. libtorch
// hands them to oneDNN unchecked, and a state of another batch size then overwrites the heap.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/runtime/operator.h>

#include "checked_operators.h"
#include "jit/ir/ir.h"

namespace torchshim {
namespace {

constexpr int64_t kLstmGates = 4;

void check_recurrent_sizes(const c10::FunctionSchema &schema, jit::Stack &stack) {
  const auto argument = [&](const char *name) -> const c10::IValue & {
    return jit::peek(stack, schema.argumentIndexWithName(name).value(), schema.arguments().size());
  };
  const bool is_packed = schema.overload_name() == "data";
  const at::Tensor &input = argument(is_packed ? "data" : "input").toTensor();
  TORCH_CHECK(input.dim() == (is_packed ? 2 : 3), schema.name(),
              " got an input with the wrong number of dimensions: ", input.sizes());
  const int64_t batch = is_packed ? argument("batch_sizes").toTensor().select(0, 0).item<int64_t>()
                                  : input.size(argument("batch_first").toBool() ? 0 : 1);
  const int64_t layers =
      argument("num_layers").toInt() * (argument("bidirectional").toBool() ? 2 : 1);

  // A quantized layer keeps its weights in objects, and its kernels check the widths themselves.
  const c10::IValue &parameters = argument("params");
  const auto weights =
      parameters.isTensorList() ? parameters.toTensorVector() : std::vector<at::Tensor>();
  const bool has_weights = weights.size() >= 2;
  TORCH_CHECK(!has_weights || input.size(-1) == weights[0].size(1), schema.name(), " expected ",
              weights[0].size(1), " input features, got ", input.size(-1));

  const c10::IValue &given = argument("hx");
  const auto states = given.isTensor() ? std::vector{given.toTensor()} : given.toTensorVector();
  for (size_t i = 0; i < states.size(); ++i) {
    // The second state is an LSTM's cell, which keeps its full width when the output is projected.
    const int64_t width = !has_weights ? states[i].size(-1)
                          : i == 0     ? weights[1].size(1)
                                       : weights[0].size(0) / kLstmGates;
    const std::vector<int64_t> expected{layers, batch, width};
    TORCH_CHECK(states[i].sizes() == c10::IntArrayRef(expected), schema.name(),
                " expected a state of shape ", c10::IntArrayRef(expected), " for a batch of ",
                batch, ", got ", states[i].sizes());
  }
}

} // namespace

void add_recurrent_checks() {
  for (const char *name :
       {"lstm", "gru", "rnn_tanh", "rnn_relu", "quantized_lstm", "quantized_gru"}) {
    for (const auto &op : jit::getAllOperatorsFor(c10::Symbol::aten(name))) {
      const std::string overload = op->schema().overload_name();
      const auto handle = c10::Dispatcher::singleton().findSchema(op->schema().operator_name());
      if (handle && (overload == "input" || overload == "data")) {
        const auto check = std::bind_front(check_recurrent_sizes, op->schema());
        *op = jit::Operator(*handle, with_check(op->getOperation(), check));
      }
    }
  }
}

} // namespace torchshim
