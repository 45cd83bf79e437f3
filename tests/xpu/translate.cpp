// Turn SPIR-V on stdin into a GPU's ELF binary, as its driver would. The ocloc of Debian does not know Battlemage.
// Usage: translate OUT PRODUCT CORE DEVICE_ID IP_VERSION XE_CORES ENGINES_PER_CORE BUILD_FLAGS
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>

#include "cif/builtins/memory/buffer/buffer.h"
#include "cif/common/cif_main.h"
#include "cif/import/cif_main.h"
#include "cif/import/library_api.h"
#include "ocl_igc_interface/igc_ocl_device_ctx.h"

namespace {

constexpr unsigned kCoresPerSlice = 4, kThreadsPerEngine = 8, kRevisionMask = 63;
constexpr char kDriverFlags[] = "-ocl-version=300 -cl-intel-enable-zebin -cl-intel-greater-than-4GB-buffer-required";

void describe(IGC::IgcOclDeviceCtxTagOCL &card, char **numbers) {
  auto number = [&](int index) { return std::stoul(numbers[index]); };
  auto platform = card.GetPlatformHandle();
  platform->SetProductFamily(number(0));
  platform->SetRenderCoreFamily(number(1));
  platform->SetDisplayCoreFamily(number(1));
  platform->SetDeviceID(number(2));
  platform->SetRenderBlockID(number(3));
  platform->SetRevId(number(3) & kRevisionMask);

  const unsigned cores = number(4), engines = number(5);
  auto size = card.GetGTSystemInfoHandle<IGC::GTSystemInfo<3>>();
  size->SetSliceCount(cores / kCoresPerSlice);
  size->SetMaxSlicesSupported(cores / kCoresPerSlice);
  size->SetSubSliceCount(cores);
  size->SetMaxSubSlicesSupported(cores);
  size->SetDualSubSliceCount(cores);
  size->SetMaxDualSubSlicesSupported(cores);
  size->SetMaxEuPerSubSlice(engines);
  size->SetEUCount(cores * engines);
  size->SetThreadCount(cores * engines * kThreadsPerEngine);
}

int fail(const std::string &reason) {
  std::cerr << reason << '\n';
  return 1;
}

}  // namespace

int main(int count, char **arguments) {
  if (count != 9) return fail("translate takes 8 arguments; see the top of its source");
  auto library = CIF::OpenLibraryInterface(CIF::OpenLibrary("libigc.so.1", false));
  if (!library || !library->IsValid()) return fail("libigc.so.1 or a library that it needs is missing");
  CIF::CIFMain *igc = library->GetCIFMain();
  auto card = igc->CreateInterface<IGC::IgcOclDeviceCtxTagOCL>();
  describe(*card, arguments + 2);

  std::ostringstream input;
  input << std::cin.rdbuf();
  const std::string spirv = input.str(), flags = arguments[8];
  auto source = CIF::Builtins::CreateConstBuffer(igc, spirv.data(), spirv.size());
  auto options = CIF::Builtins::CreateConstBuffer(igc, flags.c_str(), flags.size() + 1);
  auto driver_options = CIF::Builtins::CreateConstBuffer(igc, kDriverFlags, sizeof kDriverFlags);
  auto translation = card->CreateTranslationCtx(IGC::CodeType::spirV, IGC::CodeType::oclGenBin);
  auto result = translation->Translate(source.get(), options.get(), driver_options.get(), nullptr, 0);
  if (!result) return fail("IGC gave no result");
  if (!result->Successful()) {
    auto *log = result->GetBuildLog();
    return fail({log->GetMemory<char>(), log->GetSizeRaw()});
  }
  auto *binary = result->GetOutput();
  return !std::ofstream(arguments[1], std::ios::binary).write(binary->GetMemory<char>(), binary->GetSizeRaw());
}
