// The cross-entropy kernel, as fp8/kernels/cross_entropy.py calls it.
#include "../cross_entropy.h"

#include "../binding.h"

namespace fp8::binding {
namespace {

struct CrossEntropyKernels {
    template <class Place>
    static void define(py::module_ m) {
        m.def("cross_entropy", [](int64_t place, Fields logits, int64_t labels, int64_t first, int64_t words,
                                  int64_t own, int64_t shards, int64_t ranks, int64_t weights, int64_t losses,
                                  float z_loss) {
            start<Place>(CrossEntropy{matrix(logits), reinterpret_cast<const int64_t*>(labels), first, words,
                                      reinterpret_cast<Softmax*>(own), reinterpret_cast<const Softmax*>(shards), ranks,
                                      floats_at(weights), floats_at(losses), z_loss},
                         place);
        });
    }
};

const Registered<CrossEntropyKernels> cross_entropy_kernels;

}  // namespace
}  // namespace fp8::binding
