func.func @main(%in0: tensor<2x3xf32>, %in1: tensor<3xf32>) -> (tensor<2x3xf32>) {
  %v0 = "stablehlo.broadcast_in_dim"(%in1) {broadcast_dimensions = array<i64: 1>} : (tensor<3xf32>) -> (tensor<2x3xf32>)
  %v1 = "stablehlo.add"(%in0, %v0) : (tensor<2x3xf32>, tensor<2x3xf32>) -> (tensor<2x3xf32>)
  return %v1 : tensor<2x3xf32>
}
