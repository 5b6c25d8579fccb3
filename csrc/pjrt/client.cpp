#include "pjrt/client.h"

namespace systole::pjrt {
namespace {

PJRT_Buffer_Type buffer_type(DType dtype) {
  constexpr std::array types{
      PJRT_Buffer_Type_PRED,      PJRT_Buffer_Type_U8,     PJRT_Buffer_Type_S8,
      PJRT_Buffer_Type_S16,       PJRT_Buffer_Type_S32,    PJRT_Buffer_Type_S64,
      PJRT_Buffer_Type_U16,       PJRT_Buffer_Type_U32,    PJRT_Buffer_Type_U64,
      PJRT_Buffer_Type_F16,       PJRT_Buffer_Type_BF16,   PJRT_Buffer_Type_F32,
      PJRT_Buffer_Type_F64,       PJRT_Buffer_Type_C64,    PJRT_Buffer_Type_C128,
      PJRT_Buffer_Type_F8E4M3FN,  PJRT_Buffer_Type_F8E5M2, PJRT_Buffer_Type_F8E4M3FNUZ,
      PJRT_Buffer_Type_F8E5M2FNUZ};
  return types[static_cast<size_t>(dtype)];
}

PJRT_NamedValue named_value(const std::string& name, const Option& option) {
  PJRT_NamedValue value{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                        .name = name.data(),
                        .name_size = name.size(),
                        .value_size = 1};
  if (const auto* text = std::get_if<std::string>(&option)) {
    value.type = PJRT_NamedValue_kString;
    value.string_value = text->data();
    value.value_size = text->size();
  } else if (const auto* flag = std::get_if<bool>(&option)) {
    value.type = PJRT_NamedValue_kBool;
    value.bool_value = *flag;
  } else if (const auto* integer = std::get_if<int64_t>(&option)) {
    value.type = PJRT_NamedValue_kInt64;
    value.int64_value = *integer;
  } else if (const auto* list = std::get_if<std::vector<int64_t>>(&option)) {
    value.type = PJRT_NamedValue_kInt64List;
    value.int64_array_value = list->data();
    value.value_size = list->size();
  } else {
    value.type = PJRT_NamedValue_kFloat;
    value.float_value = static_cast<float>(std::get<double>(option));
  }
  return value;
}

std::vector<PJRT_NamedValue> named_values(const Options& options) {
  std::vector<PJRT_NamedValue> values;
  for (const auto& [name, option] : options) values.push_back(named_value(name, option));
  return values;
}

PJRT_TopologyDescription* create_topology(const Plugin& plugin, const std::string& name,
                                          const Options& options) {
  const std::vector<PJRT_NamedValue> values = named_values(options);
  return PJRT_CALL(plugin, TopologyDescription_Create, .topology_name = name.data(),
                   .topology_name_size = name.size(), .create_options = values.data(),
                   .num_options = values.size())
      .topology;
}

std::string kind_of(const Plugin& plugin, PJRT_DeviceDescription* description) {
  const auto args = PJRT_CALL(plugin, DeviceDescription_Kind, .device_description = description);
  return {args.device_kind, args.device_kind_size};
}

Chip chip_of(const Plugin& plugin, PJRT_DeviceDescription* description) {
  Chip chip{PJRT_CALL(plugin, DeviceDescription_Id, .device_description = description).id, {}};
  const auto args =
      PJRT_CALL(plugin, DeviceDescription_Attributes, .device_description = description);
  Dims core;
  for (const PJRT_NamedValue* value : entries_of(args.attributes, args.num_attributes)) {
    const std::string_view name(value->name, value->name_size);
    if (name == "coords" && value->type == PJRT_NamedValue_kInt64List)
      chip.coordinates.assign(value->int64_array_value,
                              value->int64_array_value + value->value_size);
    if (name == "core_on_chip" && value->type == PJRT_NamedValue_kInt64)
      core = {value->int64_value};
  }
  chip.coordinates = join(chip.coordinates, core);
  return chip;
}

PJRT_Client* create_client(const Plugin& plugin, const Options& options) {
  const std::vector<PJRT_NamedValue> values = named_values(options);
  const KeptSignalHandlers kept;
  return PJRT_CALL(plugin, Client_Create, .create_options = values.data(),
                   .num_options = values.size())
      .client;
}

WithSlack<PJRT_Program> program_of(std::string& stablehlo) {
  return {{.struct_size = PJRT_Program_STRUCT_SIZE,
           .code = stablehlo.data(),
           .code_size = stablehlo.size(),
           .format = "mlir",
           .format_size = 4}};
}

}  // namespace

Client::Client(const Plugin& plugin, const Options& options)
    : plugin_(plugin), client_(create_client(plugin, options)) {}

std::string Client::platform() const {
  const auto args = PJRT_CALL(plugin_, Client_PlatformName, .client = client_);
  return {args.platform_name, args.platform_name_size};
}

std::string Client::version() const {
  const auto args = PJRT_CALL(plugin_, Client_PlatformVersion, .client = client_);
  return {args.platform_version, args.platform_version_size};
}

std::span<PJRT_Device* const> Client::devices() const {
  const auto args = PJRT_CALL(plugin_, Client_AddressableDevices, .client = client_);
  return {args.addressable_devices, args.num_addressable_devices};
}

std::string Client::kind(PJRT_Device* device) const {
  return kind_of(plugin_,
                 PJRT_CALL(plugin_, Device_GetDescription, .device = device).device_description);
}

Chip Client::chip(PJRT_Device* device) const {
  return chip_of(plugin_,
                 PJRT_CALL(plugin_, Device_GetDescription, .device = device).device_description);
}

std::optional<MemoryStats> Client::memory_stats(PJRT_Device* device) const {
  try {
    const auto args = PJRT_CALL(plugin_, Device_MemoryStats, .device = device);
    if (!args.bytes_limit_is_set) return std::nullopt;
    return MemoryStats{args.bytes_in_use, args.bytes_limit};
  } catch (const Error&) {
    return std::nullopt;
  }
}

Upload Client::upload(PJRT_Device* device, const Type& type, const void* data,
                      std::shared_ptr<const void> lender) const {
  // Without byte strides, PJRT reads the host's data as row-major.
  const auto args = PJRT_CALL(
      plugin_, Client_BufferFromHostBuffer, .client = client_, .data = data,
      .type = buffer_type(type.dtype), .dims = type.dims.data(), .num_dims = type.dims.size(),
      .host_buffer_semantics = lender ? PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes
                                      : PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
      .device = device);
  const auto buffer = std::make_shared<Buffer>(plugin_, args.buffer);
  std::function<void(bool)> give_back;
  if (lender) give_back = [lender = std::move(lender)](bool /*succeeded*/) {};
  const CompletionPtr read =
      Event(plugin_, args.done_with_host_buffer).follow(std::move(give_back));
  return {buffer, both(read, buffer->ready_event().follow())};
}

LoadedExecutable Client::compile(std::string stablehlo, const Options& overrides) const {
  const auto program = program_of(stablehlo);
  const std::string options = compile_options(overrides);
  return {plugin_,
          PJRT_CALL(plugin_, Client_Compile, .client = client_, .program = &program.fields,
                    .compile_options = options.data(), .compile_options_size = options.size())
              .executable};
}

LoadedExecutable Client::deserialize(const std::string& bytes) const {
  return {plugin_, PJRT_CALL(plugin_, Executable_DeserializeAndLoad, .client = client_,
                             .serialized_executable = bytes.data(),
                             .serialized_executable_size = bytes.size())
                       .loaded_executable};
}

Topology::Topology(const Plugin& plugin, const std::string& name, const Options& options)
    : Handle(plugin, create_topology(plugin, name, options)) {}

std::span<PJRT_DeviceDescription* const> Topology::devices() const {
  const auto args =
      PJRT_CALL(plugin(), TopologyDescription_GetDeviceDescriptions, .topology = get());
  return {args.descriptions, args.num_descriptions};
}

std::vector<Chip> Topology::chips() const {
  std::vector<Chip> chips;
  for (PJRT_DeviceDescription* device : devices()) chips.push_back(chip_of(plugin(), device));
  return chips;
}

std::string Topology::kind() const { return kind_of(plugin(), devices()[0]); }

Options Topology::attributes() const {
  const auto args =
      PJRT_CALL(plugin(), DeviceDescription_Attributes, .device_description = devices()[0]);
  return numbers_of(args.attributes, args.num_attributes);
}

Executable Topology::compile(std::string stablehlo, const Options& overrides) const {
  const auto program = program_of(stablehlo);
  const std::string options = compile_options(overrides);
  return {plugin(),
          PJRT_CALL(plugin(), Compile, .topology = get(), .program = &program.fields,
                    .compile_options = options.data(), .compile_options_size = options.size())
              .executable};
}

}  // namespace systole::pjrt
