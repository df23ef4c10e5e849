#include "instances.cuh"

namespace gpm::cuda {

Instance find_f32(const Config& config) { return find_instance<float>(config); }

}  // namespace gpm::cuda
