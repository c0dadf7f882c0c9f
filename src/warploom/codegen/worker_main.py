"""The script that the LLVM worker runs. It imports nothing of Warploom, so that it starts quickly.

Its argument is the directory that holds llvmlite. It reads marshalled requests until its input
closes. Each reply is its length in eight bytes, then the marshalled pair of whether LLVM
succeeded and the assembly or its complaint.
"""

import marshal
import sys
from importlib import import_module
from types import ModuleType


def compile_module(
    llvm: ModuleType, text: str, triple: str, processor: str, features: str, optimise: bool
) -> str:
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=processor, features=features, opt=3, codemodel="default"
    )
    machine.set_asm_verbosity(True)  # Only the comments say where a helper was called from.
    # A context keeps its metadata for as long as it lives, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        if optimise:
            options = llvm.create_pipeline_tuning_options(speed_level=1)
            builder = llvm.create_pass_builder(machine, options)
            builder.getModulePassManager().run(module, builder)
        return str(machine.emit_assembly(module))


def serve() -> None:
    sys.path.append(sys.argv[1])
    llvm = import_module("llvmlite.binding")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("warploom", "--nvptx-short-ptr")  # Shared addresses take 32 bits.
    while True:
        try:
            request = marshal.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = True, compile_module(llvm, *request)
        except RuntimeError as error:
            reply = False, str(error).strip()
        data = marshal.dumps(reply)
        sys.stdout.buffer.write(len(data).to_bytes(8) + data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
