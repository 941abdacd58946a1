#include "isa.h"

#include <stdexcept>

namespace kvguard {

std::vector<const Isa*> supported_isas() {
    std::vector<const Isa*> isas;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) isas.push_back(&kAvx512);
    if (__builtin_cpu_supports("avx2"))  // every CPU that has it has F16C too
        isas.push_back(&kAvx2);
#elif defined(__aarch64__)
    isas.push_back(&kNeon);  // every such CPU has it
#endif
    isas.push_back(&kPortable);
    return isas;
}

const Isa& find_isa(const std::string& name) {
    for (const Isa* isa : supported_isas())
        if (name == isa->name) return *isa;
    throw std::invalid_argument("this processor cannot run the loop \"" + name + "\"");
}

}  // namespace kvguard
