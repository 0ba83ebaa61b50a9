// Reading and writing TorchScript archives, through a file descriptor that Python opened.
#include <caffe2/serialize/read_adapter_interface.h>
#include <sys/stat.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>
#include <unistd.h>

#include "ivalue.h"
#include "jit/ir/ir.h"
#include "workarounds/current_state.h"
#include "workarounds/large_stack.h"

using namespace torchshim;

namespace {

// Repeats a read or write until it is whole. Returns the bytes moved.
template <typename Transfer> size_t transfer_all(size_t size, Transfer &&transfer) {
  size_t done = 0;
  while (done < size) {
    const ssize_t moved = transfer(done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      break;
    }
  }
  return done;
}

class DescriptorReader final : public caffe2::serialize::ReadAdapterInterface {
public:
  explicit DescriptorReader(int descriptor) : descriptor_(descriptor) {}

  size_t size() const override {
    struct stat status;
    return fstat(descriptor_, &status) == 0 ? status.st_size : 0;
  }

  size_t read(uint64_t position, void *buffer, size_t size, const char *) const override {
    return transfer_all(size, [&](size_t done) {
      return pread(descriptor_, static_cast<char *>(buffer) + done, size - done, position + done);
    });
  }

private:
  int descriptor_;
};

// libtorch would write these names into the archive, and then fail to read them back.
void require_writable_names(const torch::jit::Module &root) {
  static const std::unordered_set<std::string> keywords{
      "and",   "as",   "assert", "break", "class",  "continue", "def",
      "del",   "elif", "else",   "for",   "global", "if",       "import",
      "in",    "is",   "not",    "or",    "pass",   "raise",    "return",
      "while", "with", "True",   "False", "None",   "NoneType", "Ellipsis"};
  for (const auto &[name, value] : root.named_attributes()) {
    if (keywords.contains(name.substr(name.rfind('.') + 1)) ||
        root.type()->findMethod(name) != nullptr ||
        std::any_of(name.begin(), name.end(),
                    [](unsigned char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; })) {
      fail(TS_VALUE_ERROR, "an archive cannot hold '", name,
           "', which is a keyword, a method's name or not plain ASCII: rename it");
    }
  }
}

// Also refuses a constant that cannot be read.
size_t largest_method(const torch::jit::Module &root) {
  size_t most = 0;
  for (const torch::jit::Module &module : root.modules()) {
    for (const torch::jit::Method &method : module.get_methods()) {
      size_t nodes = 0;
      for_each_node(method.graph()->block(), [&](torch::jit::Node *node) {
        require_backed_constants(node);
        most = std::max(most, ++nodes);
      });
    }
  }
  return most;
}

} // namespace

ts_reply ts_archive_load(int descriptor, ts_request device) {
  return replying([&](Reply &reply) {
    Untraced untraced;
    const torch::jit::Module module =
        torch::jit::load(std::make_shared<DescriptorReader>(descriptor), optional_device(device));
    write_value(reply, module._ivalue(), nullptr);
  });
}

// Returns zero, or the errno of the write that failed.
ts_status ts_archive_save(ts_object *module, int descriptor, ts_request extra_files) {
  return guarded([&] {
    torch::jit::ExtraFilesMap extras;
    for (const auto &[name, content] : Cell(extra_files).pairs()) {
      extras[name.text()] = content.text();
    }
    // libtorch's writer aborts the process from its destructor after a short write.
    int write_error = 0;
    const auto write_bytes = [&](const void *data, size_t size) {
      const auto put = [&](size_t done) {
        return write(descriptor, static_cast<const char *>(data) + done, size - done);
      };
      if (write_error == 0 && transfer_all(size, put) != size) {
        write_error = errno;
      }
      return size;
    };
    StateAccess access({deref(module).lock}, Access::Read);
    Untraced untraced;
    require_intact(module->object, Check::Whole);
    require_writable_names(module->object);
    with_stack_for(largest_method(module->object),
                   [&] { torch::jit::ExportModule(module->object, write_bytes, extras); });
    return write_error;
  });
}
