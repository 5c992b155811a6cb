// The E2M1 kernels, as fp8/fp4/kernels.py calls them.
#include "../fp4.h"

#include "../binding.h"

namespace fp8::binding {
namespace {

PackedRows packed_rows(Fields f) { return {matrix(f[0].cast<py::tuple>()), integer(f, 1), integer(f, 2)}; }

struct Fp4Kernels {
    template <class Place>
    static void define(py::module_ m) {
        m.def("fp4_pack", [](int64_t place, Fields source, Fields target, int64_t bounds, int64_t amaxes, Fields draws,
                             bool four_over_six) {
            start<Place>(Pack{matrix(source), packed_rows(target), floats_at(bounds), floats_at(amaxes), !draws.empty(),
                              noise(draws), four_over_six},
                         place);
        });
        m.def("fp4_unpack", [](int64_t place, Fields source, Fields target, bool scaled) {
            start<Place>(Unpack{packed_rows(source), matrix(target), scaled}, place);
        });
        m.def("fp4_estimate", [](int64_t place, Fields grad, Fields weight, Fields packed, double k) {
            start<Place>(Estimate{matrix(grad), matrix(weight), packed_rows(packed), float(1 / k)}, place);
        });
    }
};

const Registered<Fp4Kernels> fp4_kernels;

}  // namespace
}  // namespace fp8::binding
