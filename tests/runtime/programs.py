"""Small host programs, built op by op."""

from warploom.ir import Block, Builder, Fact, Handle, Program, Tensor, Tile, Value, ops
from warploom.ir.dtypes import float32, int32


def tensor_type(rank=1, dtype=float32):
    return Tensor(dtype, (Fact(),) * rank, (Fact(),) * rank)


class Host(Builder):
    """A program whose parameters have the given types."""

    def __init__(self, **types):
        self.arguments = tuple(Value(type_, name) for name, type_ in types.items())
        super().__init__(Block(self.arguments))
        self.program = Program("test", self.block, level="threads")

    def size(self, tensor, dimension=0):
        return self.value(ops.Size(tensor, dimension), self.constant(0).type)

    def temporary(self, *shape, dtype=float32):
        return self.value(ops.Temporary(shape), tensor_type(len(shape), dtype))

    def tensor_map(self, tensor, dimensions, box, swizzle=0):
        return self.value(ops.TensorMap(tensor, dimensions, box, swizzle), Handle("tensor_map"))

    def launch(self, grid, *parameters, **options):
        """A launch whose body uses these values, in this order."""
        grid = grid if isinstance(grid, Value) else self.constant(grid)
        with self.inside(Block((Value(Tile(int32)), Value(Tile(int32))))) as body:
            for value in parameters:
                if isinstance(value.type, Tensor):
                    self.value(ops.LoadGlobal(value, self.constant(0)), Tile(value.dtype))
                elif isinstance(value.type, Handle):
                    self.emit(ops.PrefetchMap(value))
                else:
                    self.value(ops.Variable(value), Handle("variable"))
        self.emit(launch := ops.Launch(grid, body, **options))
        return launch
