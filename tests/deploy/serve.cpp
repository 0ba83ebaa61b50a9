// Uses an archive as a C++ server does. It prints one line for each thing that it reads.
#include <ATen/ops/ones.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int, char **argv) {
  torch::jit::ExtraFilesMap files{{"config.json", ""}, {"../odd.bin", ""}};
  auto model = torch::jit::load(argv[1], std::nullopt, files);
  auto x = at::ones({1, 2});
  auto step = [&] { std::cout << model.forward({x}).toTensor().sum().item<double>() << "\n"; };
  step();
  step();
  std::cout << model.attr("calls").toInt() << "\n";
  model.run_method("reset");
  step();
  std::cout << model.get_method("scaled")({}, {{"factor", 3.0}}).toDouble() << "\n";
  std::cout << model.attr("head").toModule().run_method("width").toInt() << "\n";
  std::cout << model.run_method("added", 4).toInt() << "\n";
  std::cout << model.attr("r_max").toDouble() << "\n";
  std::cout << files["config.json"] << "\n" << files["../odd.bin"].size() << "\n";
}
