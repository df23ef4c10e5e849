#include "instances.cuh"

namespace gpm::cuda {

Instance find_f16(const Config& config) { return find_instance<F16>(config); }

}  // namespace gpm::cuda
