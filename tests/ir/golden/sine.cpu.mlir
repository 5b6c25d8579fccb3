func.func @main(%in0: tensor<4xf32>) -> (tensor<4xf32>) {
  %v0 = "stablehlo.sine"(%in0) : (tensor<4xf32>) -> (tensor<4xf32>)
  %v1 = "stablehlo.optimization_barrier"(%v0) : (tensor<4xf32>) -> (tensor<4xf32>)
  return %v1 : tensor<4xf32>
}
