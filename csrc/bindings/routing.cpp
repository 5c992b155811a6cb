// The kernels that move tokens, as fp8/kernels/routing.py calls them.
#include "../routing.h"

#include "../binding.h"

namespace fp8::binding {
namespace {

struct RoutingKernels {
    static const int32_t* indices_at(int64_t address) { return reinterpret_cast<const int32_t*>(address); }

    template <class Place>
    static void define(py::module_ m) {
        m.def("permute", [](int64_t place, Fields source, int64_t rows, Fields target) {
            start<Place>(Permute{matrix(source), indices_at(rows), matrix(target)}, place);
        });
        m.def("combine", [](int64_t place, Fields source, int64_t places, int64_t weights, int64_t count, Fields target,
                            int hadamard, double multiplier) {
            start<Place>(Combine{matrix(source), indices_at(places), floats_at(weights), count, matrix(target),
                                 hadamard, float(multiplier)},
                         place);
        });
        m.def("gate_backward", [](int64_t place, Fields grad, Fields values, int64_t gates, int64_t out) {
            start<Place>(GateBackward{matrix(grad), matrix(values), floats_at(gates), floats_at(out)}, place);
        });
    }
};

const Registered<RoutingKernels> routing_kernels;

}  // namespace
}  // namespace fp8::binding
