#include "instances.cuh"

namespace gpm::cuda {

Instance find_bf16(const Config& config) { return find_instance<Bf16>(config); }

}  // namespace gpm::cuda
