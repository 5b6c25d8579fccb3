func.func @main(%in0: tensor<1x1x1x3xf32>) -> (tensor<1x1x1x2xf32>) {
  %v0 = "stablehlo.constant"() {value = dense<0xff800000> : tensor<f32>} : () -> (tensor<f32>)
  %v1 = "stablehlo.reduce_window"(%in0, %v0) ({
  ^bb0(%v2: tensor<f32>, %v3: tensor<f32>):
  %v4 = "stablehlo.compare"(%v3, %v3) {comparison_direction = #stablehlo<comparison_direction NE>} : (tensor<f32>, tensor<f32>) -> (tensor<i1>)
  %v5 = "stablehlo.compare"(%v3, %v2) {comparison_direction = #stablehlo<comparison_direction GT>} : (tensor<f32>, tensor<f32>) -> (tensor<i1>)
  %v6 = "stablehlo.or"(%v5, %v4) : (tensor<i1>, tensor<i1>) -> (tensor<i1>)
  %v7 = "stablehlo.select"(%v6, %v3, %v2) : (tensor<i1>, tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v7) : (tensor<f32>) -> ()
  }) {window_dimensions = array<i64: 1, 1, 1, 2>, window_strides = array<i64: 1, 1, 1, 1>, window_dilations = array<i64: 1, 1, 1, 1>, base_dilations = array<i64: 1, 1, 1, 1>, padding = dense<[[0, 0], [0, 0], [0, 0], [0, 0]]> : tensor<4x2xi64>} : (tensor<1x1x1x3xf32>, tensor<f32>) -> (tensor<1x1x1x2xf32>)
  return %v1 : tensor<1x1x1x2xf32>
}
