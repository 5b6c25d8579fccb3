func.func @main(%in0: tensor<1x1x1x3xf32>) -> (tensor<1x1x1x2xf32>) {
  %v0 = "stablehlo.transpose"(%in0) {permutation = array<i64: 0, 2, 3, 1>} : (tensor<1x1x1x3xf32>) -> (tensor<1x1x3x1xf32>)
  %v1 = "stablehlo.slice"(%v0) {start_indices = array<i64: 0, 0, 0, 0>, limit_indices = array<i64: 1, 1, 2, 1>, strides = array<i64: 1, 1, 1, 1>} : (tensor<1x1x3x1xf32>) -> (tensor<1x1x2x1xf32>)
  %v2 = "stablehlo.slice"(%v0) {start_indices = array<i64: 0, 0, 1, 0>, limit_indices = array<i64: 1, 1, 3, 1>, strides = array<i64: 1, 1, 1, 1>} : (tensor<1x1x3x1xf32>) -> (tensor<1x1x2x1xf32>)
  %v3 = "stablehlo.compare"(%v2, %v2) {comparison_direction = #stablehlo<comparison_direction NE>} : (tensor<1x1x2x1xf32>, tensor<1x1x2x1xf32>) -> (tensor<1x1x2x1xi1>)
  %v4 = "stablehlo.compare"(%v2, %v1) {comparison_direction = #stablehlo<comparison_direction GT>} : (tensor<1x1x2x1xf32>, tensor<1x1x2x1xf32>) -> (tensor<1x1x2x1xi1>)
  %v5 = "stablehlo.or"(%v4, %v3) : (tensor<1x1x2x1xi1>, tensor<1x1x2x1xi1>) -> (tensor<1x1x2x1xi1>)
  %v6 = "stablehlo.select"(%v5, %v2, %v1) : (tensor<1x1x2x1xi1>, tensor<1x1x2x1xf32>, tensor<1x1x2x1xf32>) -> (tensor<1x1x2x1xf32>)
  %v7 = "stablehlo.transpose"(%v6) {permutation = array<i64: 0, 3, 1, 2>} : (tensor<1x1x2x1xf32>) -> (tensor<1x1x1x2xf32>)
  return %v7 : tensor<1x1x1x2xf32>
}
