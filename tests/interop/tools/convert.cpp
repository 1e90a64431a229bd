// convert FROM TO: loads a file's weights into a module that has the same tensors, and saves that.
#include <iostream>

#include <fulmen/checkpoint/weights.h>

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  torch::nn::Module root;
  for (const auto& item : fulmen::read_state_dict(argv[1])) {
    torch::nn::Module* owner = &root;
    std::string name = item.key();
    for (std::size_t dot = 0; (dot = name.find('.')) != std::string::npos; name.erase(0, dot + 1)) {
      const std::string child = name.substr(0, dot);
      if (!owner->named_children().contains(child)) {
        owner->register_module(child, std::make_shared<torch::nn::Module>());
      }
      owner = owner->named_children()[child].get();
    }
    owner->register_buffer(name, item->new_empty(item->sizes()));
  }
  fulmen::load_weights(root, argv[1]);
  fulmen::save_weights(root, argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
