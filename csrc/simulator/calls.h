#pragma once

#include "simulator/objects.h"

// The PJRT calls that are more than a line. They throw their errors. Those that take a `late`
// status give it to their event and results.
namespace systole::simulator {

void create_client(PJRT_Client_Create_Args& args);
void memory_stats(PJRT_Device_MemoryStats_Args& args);

void compile(PJRT_Client_Compile_Args& args);
void serialize(PJRT_Executable_Serialize_Args& args);
void deserialize(PJRT_Executable_DeserializeAndLoad_Args& args);
void compiled_memory_stats(PJRT_Executable_GetCompiledMemoryStats_Args& args);

void execute(PJRT_LoadedExecutable_Execute_Args& args, const Status& late);

void upload(PJRT_Client_BufferFromHostBuffer_Args& args, const Status& late);
void download(PJRT_Buffer_ToHostBuffer_Args& args, const Status& late);
void copy_to_device(PJRT_Buffer_CopyToDevice_Args& args, const Status& late);

}  // namespace systole::simulator
