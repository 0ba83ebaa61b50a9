// Reading and writing TorchScript archives, in memory or in a file that Python opened.
#include <caffe2/serialize/read_adapter_interface.h>
#include <sys/stat.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>
#include <unistd.h>

#include "ivalue.h"
#include "jit/ir/ir.h"
#include "workarounds/checked_operators.h"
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

class MemoryReader final : public caffe2::serialize::ReadAdapterInterface {
public:
  explicit MemoryReader(std::string_view bytes) : bytes_(bytes) {}

  size_t size() const override { return bytes_.size(); }

  size_t read(uint64_t position, void *buffer, size_t size, const char *) const override {
    return position < bytes_.size() ? bytes_.copy(static_cast<char *>(buffer), size, position) : 0;
  }

private:
  std::string_view bytes_;
};

std::shared_ptr<caffe2::serialize::ReadAdapterInterface> reader_of(Cell source) {
  if (source.tag() == TS_INT) {
    return std::make_shared<DescriptorReader>(source.integer());
  }
  return std::make_shared<MemoryReader>(source.bytes());
}

// libtorch's writer aborts the process from its destructor if a write fails. So this one keeps its
// first failure for later, and drops whatever follows.
class ArchiveSink {
public:
  explicit ArchiveSink(Cell target)
      : descriptor_(target.tag() == TS_INT ? target.integer() : -1),
        append_(target.tag() == TS_INT ? nullptr : target.host_object()) {}

  void put(const void *data, size_t size) {
    if (write_error_ == 0 && !exception_) {
      append_ ? put_in_memory(data, size) : put_in_file(static_cast<const char *>(data), size);
    }
  }

  // Returns zero, or the errno of the write that failed.
  int finish() const {
    if (exception_) {
      std::rethrow_exception(exception_);
    }
    return write_error_;
  }

private:
  void put_in_file(const char *data, size_t size) {
    const auto put_rest = [&](size_t done) { return write(descriptor_, data + done, size - done); };
    if (transfer_all(size, put_rest) != size) {
      write_error_ = errno;
    }
  }

  void put_in_memory(const void *data, size_t size) {
    try {
      Reply arguments;
      arguments.open(TS_TUPLE, 1).cell(TS_BYTES, reinterpret_cast<int64_t>(data), size);
      call_host(append_, std::move(arguments));
    } catch (const std::exception &) {
      exception_ = std::current_exception();
    }
  }

  const int descriptor_;
  const HostObject append_;
  int write_error_ = 0;
  std::exception_ptr exception_;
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

// The node count of the largest method. Also refuses a constant whose storage was shrunk.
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

// `source` is a file descriptor or the archive's bytes.
ts_reply ts_archive_load(ts_request source, ts_request device) {
  return replying([&](Reply &reply) {
    Untraced untraced;
    CheckedOperators checked;
    const torch::jit::Module module = torch::jit::load(reader_of(source), optional_device(device));
    write_value(reply, module._ivalue(), nullptr);
  });
}

// `target` is a file descriptor, or a Python function that takes each piece as bytes.
// Returns zero, or the errno of the write that failed.
ts_status ts_archive_save(ts_object *module, ts_request target, ts_request extra_files) {
  return guarded([&] {
    torch::jit::ExtraFilesMap extras;
    for (const auto &[name, content] : Cell(extra_files).pairs()) {
      extras[name.text()] = content.text();
    }
    ArchiveSink sink(target);
    const auto write_bytes = [&](const void *data, size_t size) {
      sink.put(data, size);
      return size;
    };
    StateAccess access(deref(module).lock, Access::Read);
    Untraced untraced;
    CheckedOperators checked;
    require_intact(module->object, Check::Whole);
    require_writable_names(module->object);
    with_stack_for(largest_method(module->object),
                   [&] { torch::jit::ExportModule(module->object, write_bytes, extras); });
    return sink.finish();
  });
}
